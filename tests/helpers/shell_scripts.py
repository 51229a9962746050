"""Random bash scripts that end in one `swift rlhf` command. They start only harmless programs, and write nothing."""

import random

NAMES = ("A", "B", "C", "OUTER")
NUMBERS = ("N", "M")


class Generator:
    """Writes one script for a seed."""

    def __init__(self, seed):
        self.random, self.functions, self.loops = random.Random(seed), [], 0

    def pick(self, *choices):
        """One of the choices. Those that are functions are called only if they are chosen."""
        choice = self.random.choice(choices)
        return choice() if callable(choice) else choice

    def script(self):
        lines = [self.pick("", "", "", "set -e", "set -a", "set -o pipefail"), "A=a; N=2; L=(l 'm n')"]
        lines += [self.statement(2) for _ in range(self.random.randint(2, 6))]
        flags = " ".join(f'--{name} "=${{{name}-unset}}"' for name in (*NAMES, *NUMBERS))
        prefix = self.pick("", "", lambda: f"B={self.word()} ", "exec ")
        return "\n".join([*lines, f'{prefix}swift rlhf {flags} \\\n  --rest . . "${{L[@]}}" {self.word()} "$@"\n'])

    def number(self, depth=2):
        if depth == 0:
            return self.pick("0", "1", "7", "010", "0x1f", *NUMBERS, "${N:-3}")
        one, other, name = self.number(depth - 1), self.number(depth - 1), self.pick(*NUMBERS)
        sign = self.pick(*"+ - * < <= == != && || & | ^ >> , ?1:".split())
        return self.pick(
            f"{one} {sign} {other}", f"({one}) {sign} {other}", f"-({one}) / 2", f"{one} % 3", f"!({one})", f"{name}++",
            f"--{name}", f"({name} {self.pick('=', '+=', '*=')} {one})", f"2 ** 3 * {one}", one,
        )  # fmt: skip

    def expansion(self, depth):
        name = self.pick(*NAMES, *NUMBERS, "1", "L")
        default = self.pick(":-", "-", ":+", "+")
        return self.pick(
            f"${name}", f"${{{name}}}", f"${{#{name}}}", "$#", "$@", "$*", "${L[@]}", "${L[*]}", "${L[1]}", "${#L[@]}",
            f"${{{name}{self.pick('#', '##', '%', '%%')}{self.pick('*/', '.*', '?', '[a-c]*', 'a')}}}",
            lambda: f"${{{self.pick(name, name, 'L[@]', '@')}{default}{self.word(depth - 1)}}}",
            lambda: f"${{{self.pick(*NAMES)}:={self.word(depth - 1)}}}",
            lambda: f"$(( {self.number(1)} ))",
            lambda: f"$({self.pick('', 'A=inner; ')}echo {self.word(depth - 1)})",
            self.pick("`echo b  c`", "$(dirname a/b/c)", "$(basename a/b.c)", "$(cat /dev/null)", "$?"),
        )  # fmt: skip

    def word(self, depth=2):
        pieces = ["a", "b/c.d", "'x  y'", '""', r"\ ", '"p q"', "' '", r'"\$\a"', "z*", "~", r"$'\t'", "a\\\nb", "x#"]
        if depth > 0:
            pieces += [lambda: self.expansion(depth), lambda: f'"{self.expansion(depth)}"'] * 6
        return "".join(self.pick(*pieces) for _ in range(self.random.randint(1, 2)))

    def condition(self):
        name = self.pick(*NAMES)
        return self.pick(
            "true", "false", "grep -q a /dev/null", "cat /dev/null", f'[ -n "${name}" ]', f"[ -z ${name} ]",
            f'[ "${name}" = "a*" ]', f"[[ ${name} == a* ]]", f'[[ ${name} != "a*" || -z $B && $N -gt 1 ]]', "[ -d . ]",
            'test "${N:-0}" -ge 2', "[ $? -eq 0 ]",
            lambda: f"(( {self.number()} ))", lambda: f"! {self.pick('true', '[ -e absent ]', 'cat /dev/null')}",
            lambda: f"{self.condition()} {self.pick('&&', '||')} {self.condition()}",
        )  # fmt: skip

    def block(self, depth, *extra):
        return self.pick("\n", "; ").join(self.statement(depth - 1, *extra) for _ in range(self.random.randint(1, 3)))

    def simple(self):
        name, word = self.pick(*NAMES), self.word()
        return self.pick(
            f"{name}={word}", f"{name}={word}", f"{name}+={word}", f"export {name}={word} C=$A", f"export {name}",
            f"declare {name}={word}", f"unset {name}", f"export -n {name}", f"{name}={word} true", f": {word}",
            f"L=({word} x)", f"L+=({word})", "L=()", f"set -- {word} y", "shift", f"eval '{name}=$N'",
            f'let "{self.pick(*NUMBERS)} = {self.number()}"', f"(( {self.number()} ))", f"{name}={word} >/dev/null",
            lambda: f"{self.pick('', 'A=t ')}{self.pick(*self.functions, ':')} {word}",
            lambda: self.pick(*self.functions, ":"),
        )  # fmt: skip

    def function(self, depth):
        local = self.pick(
            "",
            "",
            "local A; ",
            "local -x B=l; ",
            "cat /dev/null && local C; ",
            lambda: f"local {self.pick(*NAMES)}={self.word()}; ",
        )
        body = self.block(depth, lambda: f"{self.condition()} && return {self.pick('', '0', '1')}")
        self.functions.append(name := f"f{len(self.functions)}")
        definition = self.pick(f"{name}() {{ {local}{body}; }}", f"function {name} {{\n{local}{body}\n}}")
        return self.pick(definition, f"{definition}; {name} p", f"{definition}; A=t {name}", f"{name}() ( {body} )")

    def loop(self, depth, *extra):
        self.loops += 1
        count = f"i{self.loops}"
        body = self.block(depth, *extra, lambda: f"{self.condition()} && {self.pick('break', 'continue')}")
        return self.pick(
            lambda: f"for {self.pick(*NAMES)} in {self.word()} v; do {body}; done",
            f"for (({count} = 0; {count} < 2; {count}++)); do {body}; done",
            f"{count}=0; while (( {count}++ < 2 )); do {body}; done",
            f"{count}=0; until [ $(( ++{count} )) -gt 2 ]; do {body}; done",
        )

    def statement(self, depth, *extra):
        if depth == 0:
            return self.pick(self.simple, self.simple, self.simple, *extra)
        return self.pick(
            self.simple, self.simple, self.simple, *extra,
            lambda: f"{self.condition()} {self.pick('&&', '||')} {self.simple()}",
            lambda: f"if {self.condition()}; then {self.block(depth, *extra)}; fi",
            lambda: f"if {self.condition()}; then :\nelif {self.condition()}; then A=e; else {self.simple()}; fi",
            lambda: f"case {self.word()} in a|b*) {self.simple()} ;;\n '') ;; (*) {self.block(depth, *extra)}\nesac",
            lambda: f"( {self.block(depth, 'exit 1')} )",
            lambda: f"{{ {self.block(depth, *extra)}; }}",
            lambda: f"{{ {self.block(depth)}; }} {self.pick('| cat', '& wait')}",
            lambda: f": | {self.simple()}",
            lambda: self.function(depth),
            lambda: self.loop(depth, *extra),
        )  # fmt: skip
