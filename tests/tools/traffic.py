"""What a compiled program sends between chips and to the host, read from its HLO text."""

import collections
import math
import re
from typing import NamedTuple

_COMPUTATION = re.compile(r"^(ENTRY )?%(\S+) \(.*\{\n((?: .*\n)*)\}", re.MULTILINE)
_INSTRUCTION = re.compile(r" = (.*?) ([a-z][a-z-]*)\(")
_ARRAY = re.compile(r"\b(?:pred|[a-z]+(\d+))\[([\d,]*)\]")
_CALLED = re.compile(r"\b(?:calls|body|condition|to_apply)=%([\w.-]+)")
_BRANCHES = re.compile(r"branch_computations=\{(.*?)\}|true_computation=(\S+ false_computation=[^,\s]+)")
_COLLECTIVES = ("all-reduce", "all-gather", "reduce-scatter", "all-to-all", "collective-permute")
_TO_HOST = re.compile(r'is_host_transfer=true| (in|out)feed\(|custom_call_target="[^"]*(callback|Host)')


class Traffic(NamedTuple):
    """Bytes of collectives' results on one chip, by kind. A loop's body counts once, as does the costliest branch."""

    by_kind: dict[str, int]
    in_loops: int
    host_transfers: int


def read_traffic(hlo: str) -> Traffic:
    found = _COMPUTATION.findall(hlo)
    bodies = {name: body for _, name, body in found}
    chains: set[str] = set()

    def walk(computation: str, in_loop: bool) -> collections.Counter[tuple[str, bool]]:
        sent: collections.Counter[tuple[str, bool]] = collections.Counter()
        for line in bodies[computation].splitlines():
            if not (instruction := _INSTRUCTION.search(line)):
                continue
            result, operation = instruction.groups()
            # An asynchronous collective has its result at its end.
            if (kind := operation.removesuffix("-done")) in _COLLECTIVES:
                # One that overlaps with other work is listed in each fusion that carries it on.
                chain = re.findall(r'chain_id="(\d+)"', line)
                if chains.isdisjoint(chain):
                    sent[kind, in_loop] += _bytes(result)
                chains.update(chain)
            elif branches := _BRANCHES.search(line):
                options = [walk(name, in_loop) for name in re.findall(r"%([\w.-]+)", branches[0])]
                sent += max(options, key=lambda option: option.total())
            else:
                for name in _CALLED.findall(line):
                    sent += walk(name, in_loop or operation == "while")
        return sent

    sent = walk(next(name for entry, name, _ in found if entry), False)
    by_kind = {kind: size for kind in _COLLECTIVES if (size := sent[kind, False] + sent[kind, True])}
    return Traffic(by_kind, sum(sent[kind, True] for kind in _COLLECTIVES), len(_TO_HOST.findall(hlo)))


def _bytes(shapes: str) -> int:
    return sum(
        int(bits or 8) // 8 * math.prod(int(size) for size in sizes.split(",") if size)
        for bits, sizes in _ARRAY.findall(shapes)
    )
