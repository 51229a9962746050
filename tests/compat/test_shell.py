"""A launch script is read as bash would run it, or is refused. The answer is real bash with a stand-in for `swift`."""

import os
import shutil
import subprocess
from pathlib import Path

import pytest

from covey import InputError
from covey.compat.dialects import DIALECTS, read
from covey.compat.swift.command import parse_flags
from tests.helpers.shell_scripts import Generator

pytestmark = pytest.mark.skipif(not shutil.which("bash"), reason="needs bash")

STAND_IN = """#!/bin/sh
[ "$1" = rlhf ] || exit 0
printf '%s\\0' "$@" >> "$RECORD/arguments"
env -0 > "$RECORD/environment"
"""
SET_BY_BASH = ("_", "SHLVL", "PWD", "OLDPWD", "PYTEST_CURRENT_TEST")
LEAST = {"rlhf_type": "grpo", "model": "a/m", "dataset": "a/d", "reward_funcs": "format", "num_generations": "2"}
LEAST |= {"per_device_train_batch_size": "8"}


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    """A working folder, and a small environment whose `swift` records what it is given."""
    for name in ("bin", "record", "work/sub"):
        (tmp_path / name).mkdir(parents=True)
    (tmp_path / "bin/swift").write_text(STAND_IN)
    (tmp_path / "bin/swift").chmod(0o755)
    (tmp_path / "work/common.sh").write_text("X=sourced; [ -z $NEVER ] && return; X=late\n")
    for name in ("b.jsonl", "a.jsonl", "sub/a.jsonl"):
        (tmp_path / "work" / name).touch()
    outside = {"PATH": f"{tmp_path / 'bin'}:{os.environ['PATH']}", "HOME": str(tmp_path), "OUTER": "outer value"}
    monkeypatch.setattr(os, "environ", outside | {"RECORD": str(tmp_path / "record")})
    monkeypatch.chdir(tmp_path / "work")


def by_bash(text):
    """The options and the environment that `swift rlhf` gets, or None if it is not run."""
    record = Path(os.environ["RECORD"])
    (record / "arguments").write_text("")
    Path("run.sh").write_text(text)
    subprocess.run(["bash", "run.sh"], env=os.environ, stdin=subprocess.DEVNULL, capture_output=True, timeout=20)
    if not (words := (record / "arguments").read_text().split("\0")[1:-1]):
        return None
    variables = dict(each.split("=", 1) for each in (record / "environment").read_text().split("\0")[:-1])
    return parse_flags(words)[1], {name: value for name, value in variables.items() if name not in SET_BY_BASH}


def options_of(text):
    Path("run.sh").write_text(text, newline="")
    return read(Path("run.sh")).options


def by_covey(text):
    options = options_of(text)
    variables = os.environ | options.pop("ENV", {})
    options.pop("NPROC_PER_NODE", None)
    return options, {name: value for name, value in variables.items() if value is not None and name not in SET_BY_BASH}


def accepted(text):
    """Translates the script's options, and sets its variables."""
    DIALECTS["swift"].translate(LEAST | options_of(text), {}, is_live=False).accept()


SETTINGS = [
    # Functions
    "X=2e-6; quick() { X=0.5; }",
    "X=1; function quick {\n X=2\n}",
    "X=1; f() { X=$2$#; }; f a b",
    "X=1; f() { local X=2; g; }; g() { X=3; }; f",
    "X=1; f() { declare X=2; declare -g Y=3; }; f; X=$X$Y",
    "X=1; f() { return 1; X=2; }; f || X=${X}b",
    "X=1; f() ( X=2 ); f",
    "f() { X=$Y; }; Y=a f; X=$X${Y-unset}",
    "f() { echo $1-b; }; X=$(f a)",
    "X=1; unused() { swift rlhf --x 2; }",
    # Subshells
    "X=1; (X=2)",
    "X=1; (export Y=2; exit 3) || X=$?",
    "X=1; X=2 | cat",
    "X=1; echo a | while read X; do :; done",
    "X=1; X=2 & wait",
    "X=1; { X=2; } 2>&1 | cat",
    "X=1; Y=$(X=2; echo $X); X=$X$Y",
    "X=1; { X=2; } > /dev/null",
    # Arithmetic
    "X=1; let X=X+4 'X *= 2' X++",
    "X=1; ((X += 2)); : $((X++))",
    "n=4; X=$((64 / (n * 2) - 1 + $n * 3))",
    "X=$((-7 / 2)),$((-7 % 2)),$((010 + 0x10)),$((2 ** 63)),$((1 < 2 ? 3 : 4)),$[1 + 1]",
    "X=0; for ((i = 0; i < 3; i++)); do X=$((X + i)); done",
    # Conditions and loops
    'X=a; if [[ "${QUICK:-0}" == 1 ]]; then X=b; fi',
    'n=2; if [ $n -gt 4 ]; then X=a; elif [[ -z "$Q" && $n = 2 ]]; then X=b; else X=c; fi',
    'X=a; [ abc = "a*" ] && X=b; [[ abc == "a*" ]] && X=c; [ -n $Q ] && X=${X}d',
    "X=a; test -d absent || X=b",
    "m=big\ncase $m in\n small) X=a ;;\n huge|b*)\n X=b\n ;;\n *) X=c ;;\nesac",
    'X=a; while [[ $# -gt 0 ]]; do case "$1" in --x) X=$2; shift 2;; esac; done',
    'set -- --x b; while [[ $# -gt 0 ]]; do case "$1" in --x) X=$2; shift 2;; esac; done',
    "for X in a b c; do [ $X = b ] && break; done",
    "X=a; until true; do X=b; done",
    "X=a; n=0; while true; do cat /dev/null && break; n=$((n + 1)); done",
    "X=a; for i in $(seq 3) {1..2}; do cat /dev/null || exit 1; done",
    "set -euo pipefail; mkdir -p logs; X=a; cat /dev/null || { echo failed; exit 1; }",
    # Variables and words
    ': "${X:=a}"; : ${X:=b}',
    "y=a; X=${y:?say which}${Q:+b}${y:+c}",
    "y=b; unset -v y; X=${y:-a}",
    "y=a/b/c.d.e; X=${y##*/},${y#*/},${y%.*},${y%%.*},${#y}",
    "X=1; export X=2 Y=$X; Z=$Y",
    "X=a Y=$X; X=$X$Y",
    "X=1; X=2 true",
    "L=(a 'b c'); L+=(d); X=${L[1]},$L,${#L[@]}",
    "X=~/a:~/b",
    "X=1; eval 'X=$((X + 1))'",
    "set -a; X=1; set +a; Y=2",
    "export X=1 OUTER=inner; export -n X",
    "X=1; unset OUTER",
    "X=1; : <<'END'\nX=2 don't\nEND",
    "X=1; cat <<-END > /dev/null; Y=2\n\tX=2\n\tEND",
    "X=1; trap 'echo failed' ERR; trap 'X=2' EXIT",
    'HERE="$(cd -- "$(dirname "${BASH_SOURCE[0]}")" &> /dev/null && pwd)"; . "$HERE/common.sh"; X=$X$(basename $0)',
    "X=1; source absent.sh",
]
COMMANDS = [
    "COMMON=(--beta 0\n  --stop_words \"a b\" 'c$N')\nN=${N:-4}\nNPROC_PER_NODE=$N \\\nswift rlhf \\\n"
    '  --system "say \\"\\\\boxed{}\\" in ${N}" `# why` \\\n  "${COMMON[@]}" $MORE "$@" 2>&1 | tee log',
    'main() { local X=1; swift rlhf --x $X "$@"; }; main --y 2',
    'if [ -n "$Q" ]; then swift rlhf --x 2; else swift rlhf --x 1; fi',
    "swift rlhf --x 1; exit; swift rlhf --x 2\n(",
    "echo swift rlhf --x 2; swift rlhf --x 1",
    'C="swift rlhf --x 1"; C="$C --y \'a b\'"; eval "$C"',
    "X=1; X=2 Y=$X swift rlhf --x $X",
    "cat /dev/null && export X=1 && swift rlhf --x $X",
    "timeout 10 env lower=1 swift rlhf > log --x a\\\nb",
    "swift rlhf --dataset *.jsonl '*.jsonl' absent* --x '' ~/a",
    "(export X=1; swift rlhf --x $X) & wait",
    "swift rlhf --x 1 \\",
]


@pytest.mark.parametrize("text", [f'{each}\nswift rlhf --x "$X"' for each in SETTINGS] + COMMANDS)
def test_a_script_gives_what_bash_gives(text):
    got = by_covey(text)
    assert sorted(os.listdir()) == ["a.jsonl", "b.jsonl", "common.sh", "run.sh", "sub"]  # nothing was run
    assert got == by_bash(text)


def known_part(got, want):
    """Both without the values that covey marks as unknown. Those are refused if they are needed."""
    unknown = {name for name, value in got.items() if "\0" in "".join(value)}
    return [{name: value for name, value in each.items() if name not in unknown} for each in (got, want)]


@pytest.mark.parametrize("seeds", [range(300), pytest.param(range(300, 3000), marks=pytest.mark.slow)], ids=str)
def test_a_random_script_gives_what_bash_gives_or_is_refused(seeds):
    whole = 0
    for seed in seeds:
        text = Generator(seed).script()
        try:
            got = by_covey(text)
        except InputError:
            continue
        if (want := by_bash(text)) is None:  # under `set -e`, covey takes a command of unknown status to succeed
            assert text.startswith("set -e"), text
            continue
        for ours, theirs in map(known_part, got, want):
            assert ours == theirs, f"seed {seed}:\n{text}"
        whole += got == want
    assert whole > len(seeds) / 2


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("X=$(date +%s)", "line 2: the output of `date`"),
        ("X=$RANDOM", r"line 2: `\$RANDOM`"),
        ("grep -q a b && X=2", "line 2: the condition that decides X"),
        ("f() { grep -q a b && return; X=2; }; f", "line 2: the condition that decides X"),
        ("while grep -q a b; do X=$((X + 1)); done", "line 2: the condition that decides X"),
        ("touch made; [ -f made ] && X=2", "line 2: the condition that decides X"),
        ("read -r X < a.jsonl", "line 2: what `read` stores"),
        ("printf -v X %d 2", "line 2: what `printf` stores"),
        ("let X=$(date +%s)+1", "line 2: the output of `date`"),
        ("X=${X/1/2}", r"line 2: `\${X/...}`"),
        ("unset X", r"line 3: `\$X`, which is not set"),
        ("export KEY=$(cat key)", "KEY .line 2: the output of `cat`"),
        ('eval "$(cat settings)"', "line 2: .* what `eval` runs"),
        ("export $(cat .env)", "what `export` is given .line 2"),
        ("$(cat command)", "line 2: .* which command this is"),
        ("echo X=2 > made.sh; source made.sh", "line 2: .*the script writes it"),
        ("source <(cat settings)", "line 2: .* the file that `source` reads"),
        ("cd $(cat folder)", "the folder in which the command runs .line 2"),
        ("declare -i X; X=1+1", "line 2: `declare` with `i`"),
        ("readonly X; X=2", "line 2: `X` is read-only"),
        ("shopt -s expand_aliases", "line 2: `shopt`"),
        ("trap 'X=2' DEBUG", "line 2: a `trap`"),
        ("case a in a) ;& b) X=2 ;; esac", "line 2: ';&'"),
        ("X=$((1 / 0))", "line 2: the arithmetic"),
        (": ${MODEL:?}", "line 2: .* `MODEL` is not set"),
        ("set -e; let X=0", "runs no `swift rlhf` command, since it stops at line 2"),
        ("for X in 2 3; do swift rlhf --seed $X; done; exit", "different `swift rlhf` commands .line 2"),
        ("swift rlhf --beta 0 \\\n # --seed 1 \\\n --epsilon 1; exit", "line 4 starts with a flag"),
        ("swift rlhf --beta 0 \\ \n --epsilon 1; exit", "line 3 starts with a flag"),
        ("swift rlhf --logging_steps 1 $(cat more); exit", "some of the command's flags .line 2"),
        ("grep -q a b && F='--beta 1'; swift rlhf --tf32 $F; exit", "some of the command's flags .line 2"),
        ("xargs swift rlhf --seed 1 < more; exit", "line 2: .* how 'xargs' starts"),
        ("X='a", "line 2 opens a quotation"),
        ("if true; then X=2", "`fi` is missing"),
        ("X=$X$X\n" * 40, "expand to more"),
        ("f() { f; }; f", "nested too deeply"),
        ("source run.sh", "nested too deeply"),
    ],
)
def test_what_only_a_shell_could_tell_is_refused_with_its_line(text, words):
    with pytest.raises(InputError, match=words):
        accepted(f"X=1\n{text}\nswift rlhf --seed $X")


@pytest.mark.parametrize(
    "text",
    [
        'source ~/.bashrc; eval "$(conda shell.bash hook)"; conda activate a; swift rlhf --seed 1',
        "set -e; source absent/bin/activate; swift rlhf --seed 1",
        "export MASTER_PORT=$((RANDOM + 1024)) OMP_NUM_THREADS=$(nproc); swift rlhf --seed 1",
        "export WORLD_SIZE=8; PYTHON=$(which python); $PYTHON -m swift.cli.main rlhf --seed 1",
        "exec > >(tee log-$(date +%s)) 2>&1; nohup swift rlhf --seed 1 &",
        "until curl -s localhost; do sleep 1; done; swift rlhf --seed 1; swift export --adapters $(ls -t | head -1)",
        "for try in 1 2; do swift rlhf --seed 1 && break; done",
        "# it's a file of flags\r\n--seed\r\n  1\r\n",
    ],
)
def test_the_command_is_found_among_programs_that_are_not_run(text):
    assert options_of(text) == {"seed": "1"}


@pytest.mark.parametrize(
    ("code", "rest"),
    [
        ("import swift.cli.rlhf; print(swift.cli.rlhf.__file__)", ""),
        ("import swift.cli.rlhf as entry; print(entry.__file__)", ""),
        ("from swift.cli import rlhf; import inspect; print(inspect.getfile(rlhf))", ""),
        ("import importlib.util; print(importlib.util.find_spec('swift.cli.rlhf').origin)", ""),
        ("import os, swift; print(os.path.join(os.path.dirname(swift.__file__), 'cli', 'rlhf.py'))", ""),
        ("import swift; from pathlib import Path; print(Path(swift.__file__).parent / 'cli' / 'rlhf.py')", ""),
        ("import swift; print(swift.__path__[0] + '/cli/main.py')", " rlhf"),
        ("import os, swift; print(os.path.dirname(swift.__file__))", "/cli/rlhf.py"),
    ],
)
def test_an_entry_point_that_python_locates_is_recognised(code, rest):
    text = f'ENTRY=$(python3 -c "{code}")\ntorchrun --nproc_per_node=4 --master_port 29500 $ENTRY{rest} --seed 1'
    assert options_of(text) == {"seed": "1", "NPROC_PER_NODE": "4", "ENV": {"NPROC_PER_NODE": "4"}}


@pytest.mark.parametrize(
    "code",
    [
        "import swift.cli.sft; print(swift.cli.sft.__file__)",
        "import swift.cli.rlhf; open('made', 'w'); print(swift.cli.rlhf.__file__)",
        "import swift.cli.rlhf; print(swift.cli.rlhf.__file__.upper())",
        "print(",
        "",
    ],
)
def test_other_python_is_neither_run_nor_taken_for_the_entry_point(code):
    with pytest.raises(InputError, match="runs no `swift rlhf` command"):
        options_of(f'torchrun $(python -c "{code}") --seed 1')
    assert not Path("made").exists()


def test_a_located_path_is_still_unknown_as_a_value():
    with pytest.raises(InputError, match=r"output_dir: only a shell .*line 1: the output of `python`"):
        accepted('swift rlhf --output_dir $(python -c "import swift; print(swift.__file__)")')


def test_a_script_that_takes_too_long_to_follow_is_refused(monkeypatch):
    monkeypatch.setattr("covey.compat.shell.interpreter._MAX_STEPS", 500)
    with pytest.raises(InputError, match=r"line 1: .* more than 500 steps"):
        options_of("for ((i = 0; ; i++)); do for ((j = 0; j < 200; j++)); do :; done; done")


def test_an_unknown_value_is_harmless_in_an_option_without_effect():
    accepted("swift rlhf --dataset_num_proc $(nproc) --logging_dir logs/$(date +%s)")
    with pytest.raises(InputError, match="output_dir: only a shell"):
        accepted("swift rlhf --output_dir logs/$(date +%s)")


def test_each_machine_takes_its_own_command():
    text = "NODE_RANK=0 swift rlhf --seed 1\nNODE_RANK=1 MASTER_ADDR=first swift rlhf --seed 1"
    assert options_of(text)["ENV"] == {"NODE_RANK": "0"}
    os.environ["NODE_RANK"] = "1"
    assert options_of(text)["ENV"] == {"MASTER_ADDR": "first"}


def test_the_scheduler_of_the_script_s_server_goes_to_the_trainer():
    text = "A=1 swift rollout --model m --multi_turn_scheduler mine &\nswift rlhf --seed 1"
    assert options_of(text) == {"multi_turn_scheduler": "mine", "seed": "1"}


def test_a_script_s_variables_replace_those_outside_and_its_config_s_do_not():
    os.environ |= {"NPROC_PER_NODE": "8", "KEPT": "outer"}
    Path("c.yaml").write_text("ENV: {KEPT: config, NEW: config}")
    text = "unset OUTER; NPROC_PER_NODE=2 swift rlhf c.yaml"
    assert options_of(text)["NPROC_PER_NODE"] == "2"
    accepted(text)
    got = [os.environ.get(name) for name in ("NPROC_PER_NODE", "KEPT", "NEW", "OUTER")]
    assert got == ["2", "outer", "config", None]


def test_paths_start_in_the_folder_that_the_script_changes_to():
    options = options_of("cd sub || exit; swift rlhf --model org/name --dataset 'a.jsonl#5' org/rows --output_dir out")
    sub = Path("sub").absolute()
    assert options == {"model": "org/name", "dataset": [f"{sub}/a.jsonl#5", "org/rows"], "output_dir": f"{sub}/out"}
