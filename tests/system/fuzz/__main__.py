"""Fuzzes one protocol with atheris: python -m tests.system.fuzz TARGET --seconds N.

A finding is saved in found/TARGET, where the test suite replays it. The corpus grows in build/.
"""

import argparse
import subprocess
import sys
from pathlib import Path

HERE = Path(__file__).parent
NAMES = sorted(folder.name for folder in (HERE / "seeds").iterdir())


def fuzz(target, seconds):
    try:
        import atheris
    except ImportError:
        sys.exit("fuzzing needs atheris: pip install atheris")

    # The store runs too, but its branches would drown those of the parsers.
    with atheris.instrument_imports(include=["keepwhile"], exclude=["keepwhile.store"]):
        from tests.system.fuzz import lab

        lab.play("amqp10", [b"AMQP\3\1\0\0"])  # Loads what is imported on first use.

    from tests.system.fuzz.mutations import mutator

    corpus, found = HERE.parents[2] / "build" / "fuzz" / target, HERE / "found" / target
    for folder in (corpus, found):
        folder.mkdir(parents=True, exist_ok=True)
    options = [
        f"-max_total_time={seconds}",
        f"-artifact_prefix={found}/",
        "-max_len=8192",
        "-mutate_depth=2",
        "-timeout=10",
        "-rss_limit_mb=1024",
        "-print_final_stats=1",
    ]
    arguments = [sys.argv[0], *options, str(corpus), str(HERE / "seeds" / target)]

    def run(data):
        lab.play(target, data.split(lab.PAUSE))

    # `Fuzz` replaces `Mutate`, so it must be looked up late.
    mutate = mutator(target, lambda data, size_max: atheris.Mutate(data, size_max))
    atheris.Setup(arguments, run, custom_mutator=mutate)
    atheris.Fuzz()


def main():
    parser = argparse.ArgumentParser(prog="python -m tests.system.fuzz", description=__doc__)
    parser.add_argument("target", nargs="?", choices=NAMES, help="by default, each in turn")
    parser.add_argument("--seconds", type=int, default=600, help="for each target")
    given = parser.parse_args()
    if given.target:
        fuzz(given.target, given.seconds)
        return
    command = [sys.executable, "-m", "tests.system.fuzz", "--seconds", str(given.seconds)]
    if failed := [name for name in NAMES if subprocess.run([*command, name]).returncode]:
        sys.exit(f"findings in: {', '.join(failed)}")


main()
