"""The `math` reward on answers as models really write them."""

from contextlib import closing

import pytest

from covey.records import Group, Prompt, Trajectory
from covey.rewards.context import RewardContext
from covey.rewards.manager import RewardBatch, RewardManager
from covey.rewards.settings import Reward, build_scorers

# By kind: the row's answer, replies that give it, and replies that do not.
CASES = {
    "hashes": [
        (
            "54",
            ["#### 54\nThat covers all 6 boxes.", "#### 54\n" + "This agrees with step 2. " * 40, "so #### 54"],
            ["#### 48\nWith more it would be 54.", "#### 54\nNo, I miscounted.\n#### 48", "#### 540", "#### 54.5"],
        ),
        ("54", ["####54", "#### **54**", "#### $54", "#### 54 eggs\nIn 6 boxes.", "####\n54"], ["#### 48 or 54"]),
        ("54", ["#### 54."], ["#### 54 or 48", "#### 48, 54", "#### 48 54", "#### -54", "#### 50 4"]),
    ],
    "markdown": [
        ("7", ["#### 1. Add them\nWe get 7.", "#### Step 2\nWe get 7.", "### Answer\n7\n\nI used 2 steps."], []),
        ("1", [], ["#### 1. Add them\nWe get 7.", "#### 1) Add\nWe get 7.", "**Step 1:** we get 7"]),
        ("73", ["2*234 = 468\n\n✅ Final Answer: **73**", "So **73** people own all 4.", "**73**", "`73`"], []),
        ("4", ["Total:\n- cats: 4"], ["So **73** people own all 4."]),
    ],
    "labels": [
        (
            "12",
            [
                "Final answer: 12\nI checked it 3 times.",
                "**Final Answer:** 12",
                "**Final Answer**\n\n$$\n12\n$$\n\nIt took 3 steps.",
                "The answer is 12, because 3 boxes hold 4 each.",
                "Answer: After 3 days she has 12 apples.",
                "The final answer is $12$. I hope it is correct.",
                "The answer is 10. No, wait. The answer is 12.",
                "\\boxed{10} was a slip.\nFinal answer: 12",
                "\\boxed{12}\nThis answer is 2 more than before.",
                "It is 12, not 13.",
                "On day 3, 12 remain.",
                "答案是12。",
            ],
            [
                "Final answer: 13\nWith one less it would be 12.",
                "The answer is not 12.",
                "The answer is 13, not 12.",
                "\\boxed{12} was a slip.\nFinal answer: 10",
                "The final answer is 12. No, wait. Final answer: 10",
                "The final answer is $12$. I hope it is correct. No: \\boxed{10}",
                "Answer: 112",
                "It is model B12.",
            ],
        ),
    ],
    "words after a label": [
        (
            "12",
            [
                "Answer: She has 3 boxes of 4.\nSo she has 3*4=12 apples.",
                "To find the answer, note there is a box with 3 rows.\nSo there are 12.",
                "\\boxed{12}. The final answer is based on 3 facts.",
                "Final answer: She has 12 apples.\nThey fill 3 boxes.",
                "Final answer:\n- 12",
                "The answer is 12!",
                "The answer is about 12, since 3 boxes hold 4.",
                "She has 12 apples (3 per box).",
                '{"answer": 12}',
                "<b>12</b>",
                "__12__",
                "\\boxed{\\text{The answer is } 12}",
            ],
            [
                "Final answer: She has 13 apples.\nOne less is 12.",
                "Final answer:\n-12",
                "She has 3 apples (12 slices).",
            ],
        ),
    ],
    "boxes": [
        (
            "12",
            [
                "\\boxed{10}. Wait, that is wrong. It is \\boxed{12}.",
                "First \\boxed{5}, and so the total is \\boxed{12}.",
                "\\boxed{12}\n\n**Final Answer**\n\\boxed{12}",
                "\\boxed{\\boxed{12}}",
                "\\boxed{12}. I put it in \\boxed{} as asked.",
                "$\\boxed 12$",
                "\\fbox{12}",
                "\\[\n5 + 7 = \\boxed{12}\n\\]",
                "\\boxed{012}",
                "That is 144 inches, or $\\boxed{12}$ feet.",
            ],
            [
                "\\boxed{12}. Wait, that is wrong. It is \\boxed{10}.",
                "\\boxed{12",
                "It is 12, so \\boxed{\\frac{1}{",
                "\\boxed{12}. No, it is \\boxed{1",
                "\\boxed{}",
                "12 is close, but \\boxed{\\text{no solution}}",
                "12 is close, but \\boxed{?}",
            ],
        ),
    ],
    "hedges": [
        (
            "12",
            ["\\boxed{12} or \\boxed{12.0}", "12 feet, or 144 inches, so the answer is 12 feet, or 144 inches"],
            [
                "\\boxed{12} or \\boxed{13}",
                "\\boxed{13} or \\boxed{12}",
                "\\boxed{11}\n\\boxed{13}\n\\boxed{12}",
                "\\boxed{13}, or if the ends count as well, \\boxed{12}",
                "\\boxed{12, 13}",
                "\\boxed{12 \\text{ or } 13}",
                "\\boxed{12 \\text{ or 13}}",
                "\\boxed{12 \\text{ or more}}",
                "\\boxed{12} or 13",
                "The answer is 12 or 13.",
                "The answer is 12 (or maybe 13).",
                "It is either 13 or 12.",
                "It is 13 apples or 12 apples.",
                "It might be 13, or perhaps it is 12.",
                "It is one of 10, 11, 12",
                "Candidates are 10 11 12",
                "\\boxed{5 7}",
                "<answer>12 or 13</answer>",
                "\\boxed{\\pm 12}",
                "\\boxed{x > 12}",
                "It takes 10-12 days.",
            ],
        ),
        ("0.5", ["The answer is 1/2 or 0.5.", "$\\frac{1}{2}$, or 50%"], []),
    ],
    "units": [
        ("12", ["\\boxed{12 \\text{ cm}^2}", "\\boxed{12\\,\\mathrm{km/h}}", "\\boxed{12 apples}", "12cm", "12 m"], []),
        ("12", ["\\boxed{12^\\circ}", "It is 12°.", "She earns 12 a day.", "the 12th"], ["\\boxed{12t}", "$12\\pi$"]),
        ("12\\text{ cm}", ["12", "It is 12 cm."], ["120"]),
        ("3", [], ["\\boxed{3\\mathrm{i}}", "\\boxed{3 \\text{ million}}", "It is 3x."]),
        ("3000000", ["It is 3 million.", "\\boxed{3 \\text{ million}}", "3 \\times 10^6", "3e6"], []),
    ],
    "variables, not units": [("2abc", ["\\boxed{2abc}"], ["2"]), ("3 ab", ["3ab"], ["3"]), ("3", ["3mph"], ["$3 xy$"])],
    "currency": [
        ("29", ["It costs $29.00.", "\\boxed{\\$29}", "From $7.50 and $5 we get $29.", "€29", "It is 29$."], ["$2.90"]),
        ("-5", ["The change is -$5.", "\\boxed{-\\$5}"], ["The change is $5."]),
    ],
    "separators": [
        ("1234567", ["1,234,567", "\\boxed{1{,}234{,}567}", "\\boxed{1,\\!234,\\!567}", "$1\\,234\\,567$"], []),
        ("70000", ["It is 70 000.", "It is 70\u202f000.", "He made **$70,000**."], ["It is 70.000."]),
        ("70", [], ["\\boxed{70,000}", "\\boxed{70\\,000}", "It is 70,000."]),
        ("3.5", ["Das sind 3,5 Liter."], ["35"]),
    ],
    "percentages": [
        ("25\\%", ["25%", "It is 25 percent.", "\\boxed{25}", "0.25", "\\boxed{25 \\text{ percent}}"], ["2.5%"]),
        ("12.5", ["It is 12.5%.", "\\boxed{12.5\\%}"], ["125%"]),
        ("0.25", ["It is 25%."], ["25"]),
    ],
    "unicode": [
        ("-3", ["\u22123", "It is \u22123.", "\\boxed{\u22123}", "It is \u20133."], ["3"]),
        ("3", ["\uff13"], ["It is \u22123.", "It is 3².", "It is √3.", "It is 3½.", "It is 3π."]),
        ("2\\sqrt{3}", ["2√3", "The answer is 2√3.", "It is 2*sqrt(3).", "So it is 2\\sqrt{3} cm."], ["It is 2."]),
    ],
    "fractions": [
        ("\\frac{3}{4}", ["\\boxed{\\dfrac{3}{4}}", "\\tfrac34", "It is 3/4.", "It is .75", "¾"], ["\\frac{4}{3}"]),
        ("\\frac{8}{3}", ["It is 2 2/3 cups.", "\\boxed{2\\frac{2}{3}}", "$\\frac{8}{3} \\approx 2.67$"], ["2.67"]),
        ("2", [], ["It is 2 2/3 cups.", "It is 2/3.", "The answer is 2^{10}.", "So it is 2\\sqrt{3} cm."]),
        ("\\frac{1}{2}", [], ["It is \\frac{1}{2}\\pi in all.", "It is 1 + \\frac{1}{2} in all."]),
        ("\\frac{1}{3}", ["0.333333"], ["0.3"]),
    ],
    "tiny numbers": [
        ("0.0000001", ["10^{-7}", "1e-7"], ["0", "0.0000002"]),
        ("\\frac{1}{2^{99}}", ["2^{-99}"], ["\\frac{1}{2^{98}}"]),
    ],
    "text": [
        ("13", ["\\boxed{\\text{13}}", "\\boxed{\\textbf{13}}", "\\boxed{\\mathbf{13}}", "$\\text{13 cats}$"], []),
        ("\\text{east}", ["\\boxed{\\text{East}}"], ["\\boxed{\\text{west}}"]),
        ("1 - \\frac{1}{\\mathrm{e}}", ["\\boxed{1 - e^{-1}}"], ["\\boxed{1 + \\frac{1}{\\mathrm{e}}}"]),
        ("4:30", ["At 4:30.", "\\boxed{4:30 \\text{ p.m.}}"], ["\\boxed{2:15}"]),
    ],
    "choices": [
        (
            "B",
            [
                "B",
                "(b)",
                "\\boxed{\\text{B}}",
                "\\boxed{\\textbf{(B)}\\ 12}",
                "\\boxed{\\text{B: A larger sample}}",
                "The answer is (B).",
                "Answer: B because C is too small",
                "\\boxed{H \\ll \\Delta E}\n\n**Answer: B**",
                "Answer: A\nNo.\nAnswer: B",
                "I think that B fits. A smaller one would not.",
            ],
            [
                "Answer: A or B",
                "Answer: B/D",
                "Answer: B, C",
                "\\boxed{B, C}",
                "\\boxed{A} \\boxed{B}",
                "The answer is C, not B.",
                "A) 10\nB) 12",
                "Because.",
            ],
        ),
        ("\\text{(A)}", ["The answer is A."], ["A good guess is C."]),
        ("The answer is C.", ["C"], ["D"]),
    ],
    "intervals, tuples and sets": [
        ("[1, 3)", ["\\boxed{\\left[1, 3\\right)}", "The answer is [1, 3)."], ["(1, 3)", "[1, 3]", "3"]),
        ("(-\\infty, 2] \\cup (3, \\infty)", ["(-∞, 2] \u222a (3, ∞)"], ["(-\\infty, 2]"]),
        ("(3, -1)", ["The point is (3, -1).", "\\boxed{(x, y) = (3, -1)}"], ["(-1, 3)", "-1"]),
        ("\\{1, 2\\}", ["\\boxed{2, 1}", "\\boxed{1} and \\boxed{2}", "The roots are 1 and 2."], ["2", "1, 2, 3"]),
        ("-2, 2", ["\\boxed{\\pm 2}", "$x = 2$ or $x = -2$", "So x = -2 or x = 2."], ["\\boxed{2}"]),
        ("2", [], ["The point is (1, 2).", "The roots are 1 and 2."]),
        ("\\begin{pmatrix} 1 \\\\ 2 \\end{pmatrix}", ["\\boxed{\\begin{pmatrix}1\\\\2\\end{pmatrix}}"], ["2"]),
    ],
    "equations": [
        ("5", ["x = 5", "\\boxed{x = 5}", "So x = 2 + 3 = 5.", "Thus $x=5$."], ["x = 6", "So 5 + 1 = 6.", "x \\ne 5"]),
        ("5", ["$$\\begin{aligned} x &= 2 + 3 \\\\ &= 5 \\end{aligned}$$", "$x \\approx 5$"], []),
        ("x = 5", ["5", "\\boxed{x=5}"], ["\\boxed{x = -5}"]),
        ("y = 2x + 1", ["The line is y = 1 + 2x."], ["The line is y = 3x + 1."]),
        ("3x - y + 13 = 0", ["\\boxed{3x - y = -13}"], ["The line is 3x + 4y + 14 = 0."]),
        ("x^2 + 1", ["The answer is x^2 + 1.", "It is x² + 1.", "x**2 + 1"], ["It is x^3 + 1."]),
    ],
    "products of variables, and MATH's dollars": [
        ("xyz+1", [r"\boxed{xyz+1}", r"\boxed{1 + xyz}"], [r"\boxed{1}"]),
        ("a^2 + b^2 - abc", [r"\boxed{a^2+b^2-abc}"], [r"\boxed{a^2+b^2}"]),
        (r"\$32,\!348", [r"\boxed{32348}"], [r"\boxed{32}", r"\boxed{348}"]),
    ],
    "tags": [
        ("8", ["<answer>8", "<answer> 8 </answer> of 9"], ["<think>So <answer>8</answer>", "<think>8</think>"]),
        ("8", [], ["<think><answer>8</answer></think>9", "<think>It could be \\boxed{8}, but"]),
    ],
}
TABLE = [
    pytest.param(answer, reply, is_right, id=f"{kind}: {answer}: {reply[:60]}")
    for kind, rows in CASES.items()
    for answer, right, wrong in rows
    for is_right, replies in ((True, right), (False, wrong))
    for reply in replies
]


def score(answer, reply):
    attempt = Trajectory([], [], reply, "stop")
    with closing(RewardManager(build_scorers([Reward("math")], RewardContext(12, None, None, None)), 1)) as manager:
        RewardBatch(manager, 1).finish([Group(Prompt({"prompt": "q", "answer": answer}, (1,), "row 1", 0), [attempt])])
    return attempt.rewards["math"]


@pytest.mark.parametrize(("answer", "reply", "is_right"), TABLE)
def test_math_reads_the_answer_that_a_reply_gives(answer, reply, is_right):
    assert score(answer, reply) == is_right


@pytest.mark.slow
@pytest.mark.parametrize("filler", ["1, ", "(", "$", "\\boxed{1} ", "\\(", "The answer is 3. ", "**a ", "{", "1 + "])
def test_a_long_degenerate_reply_still_gets_its_verdict(filler):
    assert score("12", filler * 3000 + "\n\nSo the result is \\boxed{12}") == 1
