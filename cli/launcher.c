/* The `stallwatch` command on Linux: it notes which signals are ignored, and then becomes the Python script beside it.
 *
 * Python ignores SIGPIPE and SIGXFSZ before any code of ours runs, and keeps no record of how it found them. The job of
 * `stallwatch run` has to inherit them as they were. A shell script could not do this: it would change the environment.
 */

#include <errno.h>
#include <limits.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/auxv.h>
#include <unistd.h>

/* setup.py has the first name too, and cli/launch.py the second. */
static const char SCRIPT[] = ".python-stallwatch";
static const char IGNORED_VARIABLE[] = "STALLWATCH_IGNORED_SIGNALS";

/* Returns the signal's bit, as in SigIgn of /proc/PID/status, if it is ignored, and else 0. */
static unsigned long bit_if_ignored(int number)
{
	struct sigaction action;

	return sigaction(number, NULL, &action) == 0 && action.sa_handler == SIG_IGN ? 1UL << (number - 1) : 0;
}

int main(int argc, char **argv)
{
	char mask[32], path[PATH_MAX + sizeof(SCRIPT)] = "its own file";

	snprintf(mask, sizeof(mask), "%lx", bit_if_ignored(SIGPIPE) | bit_if_ignored(SIGXFSZ));
	if (setenv(IGNORED_VARIABLE, mask, 1) == 0 && realpath((const char *)getauxval(AT_EXECFN), path)) {
		strcpy(strrchr(path, '/') + 1, SCRIPT);
		execv(path, argv);
	}
	fprintf(stderr, "stallwatch: cannot run %s: %s\n", path, strerror(errno));
	return 1;
}
