// SPDX-License-Identifier: MIT OR GPL-2.0-only
// Knows by their hashes the methods of HTTP, and the paths and clients that ask a server for none of its work.
#pragma once
#include "common.h"

#define HASHED(hash, letter) ((hash) * 16777619u + ((letter) | 0x20))
// The compiler turns this into a number.
#define WORD(text)                                                          \
	({                                                                  \
		u32 hash_ = 0;                                              \
		_Pragma("unroll") for (int i_ = 0; i_ < sizeof(text) - 1; i_++) \
			hash_ = HASHED(hash_, text[i_]);                    \
		hash_;                                                      \
	})
#define IS_WORD(text) (word == WORD(text))

APART int is_method(u32 word)
{
	return IS_WORD("post") || IS_WORD("get") || IS_WORD("put") || IS_WORD("head") || IS_WORD("options") ||
	       IS_WORD("delete") || IS_WORD("patch");
}

// Tells whether a part of a path asks after the server, and not for its work.
APART int names_a_check(u32 word, u32 is_get)
{
	if (IS_WORD("health") || IS_WORD("healthz") || IS_WORD("healthy") || IS_WORD("healthcheck") ||
	    IS_WORD("health_check") || IS_WORD("health-check") || IS_WORD("health_generate") || IS_WORD("_health") ||
	    IS_WORD("ping") || IS_WORD("metrics"))
		return 1;
	return is_get && (IS_WORD("ready") || IS_WORD("readyz") || IS_WORD("readiness") || IS_WORD("live") ||
			  IS_WORD("livez") || IS_WORD("liveness") || IS_WORD("alive") || IS_WORD("startup") ||
			  IS_WORD("status") || IS_WORD("stats") || IS_WORD("prometheus") ||
			  IS_WORD("version") || IS_WORD("info") || IS_WORD("models") || IS_WORD("config") ||
			  IS_WORD("load") || IS_WORD("props") || IS_WORD("slots") || IS_WORD("tags") || IS_WORD("ps") ||
			  IS_WORD("v2") || IS_WORD("get_load") || IS_WORD("model_info") || IS_WORD("get_model_info") ||
			  IS_WORD("server_info") || IS_WORD("get_server_info") || IS_WORD("docs") ||
			  IS_WORD("openapi.json") || IS_WORD("favicon.ico") || IS_WORD("robots.txt"));
}

// Tells whether a User-Agent, up to its first slash or space, is that of a prober or a scraper. So is a browser that
// only fetches: it shows the dashboard of a job that need not be a server at all.
APART int names_an_onlooker(u32 word, u32 is_get)
{
	if (is_get && IS_WORD("mozilla"))
		return 1;
	return IS_WORD("kube-probe") || IS_WORD("prometheus") || IS_WORD("elb-healthchecker") || IS_WORD("googlehc") ||
	       IS_WORD("consul") || IS_WORD("blackbox") || IS_WORD("blackbox-exporter") || IS_WORD("vm_promscrape") ||
	       IS_WORD("stallwatch");
}
