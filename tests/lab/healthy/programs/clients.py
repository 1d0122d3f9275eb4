"""Sends requests at random times. After the seconds and the seed come the URL, the rate, and a body with SIZE in it."""

import sys
import time
import urllib.request
from concurrent.futures import ThreadPoolExecutor

from common import dice, running

url, per_second, body = sys.argv[3:]
direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))


def ask(size):
    data = body.replace("SIZE", str(size)).encode() or None
    request = urllib.request.Request(url.replace("SIZE", str(size)), data, {"Content-Type": "application/json"})
    with direct.open(request, timeout=120) as reply:
        return len(reply.read())


with ThreadPoolExecutor(32) as pool:
    replies = []
    while running():
        replies.append(pool.submit(ask, min(500, 1 + int(dice.lognormvariate(3.5, 1)))))
        time.sleep(dice.expovariate(float(per_second)))
print(len(replies), "requests for", sum(reply.result() for reply in replies), "bytes")
