"""Ends what an agent left running in its sandbox."""

from envserver import Runtime

NO_TIMEOUT = 7 * 24 * 3600.0
"""The time-out of a reward whose every command has its own. Were it reached, a slow policy would go unscored."""

_TIMEOUT = 120.0
# Commands, and their orphans, are children of the process that started this shell. Only built-ins are used, so it
# works with no room for another process. A dead leader may have live threads, so each thread is looked at.
_KILL_THE_OTHERS = r"""
while :; do
    found=
    for file in /proc/[0-9]*/task/[0-9]*/stat; do
        stat= pid=${file#/proc/}
        pid=${pid%%/*}
        { while read -r line; do stat=$line; done <"$file"; } 2>/dev/null
        set -- ${stat##*) }
        if [ "$2" = "$PPID" ] && [ "$pid" != $$ ] && [ "$1" != Z ]; then
            found=yes
            kill -9 "$pid" 2>/dev/null
        fi
    done
    [ "$found" ] || break
done
"""


async def end_processes(runtime: Runtime) -> bool:
    """False if one would not die, or the sandbox is too broken to tell."""
    if not runtime.isolates:
        raise ValueError("outside an isolating runtime, this would end the worker's other children")
    # This reaches a process that forks faster than it can be looked up. Only a sandbox's first process is spared.
    at_once = '[ "$PPID" != 1 ] || kill -9 -1 2>/dev/null'
    result = await runtime.run(["/bin/sh", "-c", at_once + _KILL_THE_OTHERS], cwd="/", timeout=_TIMEOUT)
    return result.exit_code == 0
