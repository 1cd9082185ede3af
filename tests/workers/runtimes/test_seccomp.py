"""The filter, run step by step as the kernel would, for machines other than this one too."""

import errno
import struct

import pytest

from envserver.workers.runtimes.supervisor import seccomp

ALLOW, FAIL_WITH = 0x7FFF0000, 0x00050000
JUMPS = {0x15: int.__eq__, 0x35: int.__ge__, 0x45: int.__and__}


def verdict(program, architecture, number, argument):
    steps, fields = list(struct.iter_unpack("HBBI", program)), {0: number, 4: architecture, 16: argument}
    place = loaded = 0
    while steps[place][0] != 0x06:
        operation, if_true, if_false, operand = steps[place]
        if operation == 0x20:
            loaded = fields[operand]
        else:
            place += if_true if JUMPS[operation](loaded, operand) else if_false
        place += 1
    return steps[place][3]


@pytest.mark.parametrize("machine", seccomp.MACHINES)
def test_each_call_gets_its_own_rule_and_every_other_is_allowed(machine):
    (architecture, column), program = seccomp.MACHINES[machine], seccomp.program(machine)
    rules = {numbers[column]: (FAIL_WITH | error, test) for numbers, error, test in seccomp._RULES.values()}
    for number in range(600):
        denial, test = rules.get(number, (ALLOW, None))
        assert verdict(program, architecture, number, test[1] if test else 0) == denial
        assert verdict(program, architecture, number, 0) == (ALLOW if test else denial)
        assert verdict(program, architecture, number | 0x40000000, 0) == FAIL_WITH | errno.ENOSYS
        assert verdict(program, architecture + 1, number, 0) == FAIL_WITH | errno.ENOSYS
