"""Equivalence of mathematical answers. The cases are model-labelled."""

import re
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from itertools import pairwise

import pytest
import sympy
from helpers.tiny import read_rows
from hypothesis import given
from hypothesis import strategies as st

from ramet import load_config
from ramet.tasks.math import symbolic
from ramet.tasks.math.compare import Comparison
from ramet.tasks.math.notation import squashed, tidy
from ramet.tasks.registry import make_task

EQUAL = r"""
1000 | 1,000
10,\!080 | 10080
\frac14 | .25
\frac 59 | 5/9
1\frac{4}{5} | 1.8
\frac{8}{3} | 2 2/3
\frac{1}{3} | 0.\overline{3}
0.00001 | 1e-5
1500 | 1.5 \times 10^{3}
7 | +7.
7 | 07
5 | x = 5
x=5 | 5
5 | 2+3=5
4\sqrt{2} | 4\sqrt(2)
11\sqrt2 | 11√2
\frac{\sqrt{3}}{3} | \frac{1}{\sqrt{3}}
1+\sqrt{2} | \sqrt{3+2\sqrt{2}}
2 | \sqrt[3]{8}
3 | \log_2 8
120 | 5!
10 | \binom{5}{2}
2^{2005} | 2 \cdot 2^{2004}
0 | \sin^2 1 + \cos^2 1 - 1
\frac{\pi}{2} | 0.5\pi
6 - 5i | -5i + 6
-1 | i^2
e^2 | e \cdot e
\cot x | \frac{\cos x}{\sin x}
(a+5)(b+2) | ab+2a+5b+10
\frac{11+9a}{20} | 0.55 + 0.45a
y = 2x + 3 | 2x - y + 3 = 0
y = 2x + 3 | 3 + 2x
5x - 7y + 4 = 0 | -10x + 14y = 8
1,-2 | -2 \text{ and } 1
1,-2 | x = 1 \text{ or } x = -2
1 \pm \sqrt{19} | 1-\sqrt{19}, 1+\sqrt{19}
\{1\pm\sqrt{5},-2\} | -2, 1 + \sqrt5, 1 - \sqrt5
100, 200 | 100,200
(3,4] | 3 < x \le 4
(2,\infty) | x > 2
x \in [-2,7] | \left[-2, 7\right]
(-\infty, 2) \cup (3, \infty) | x > 3 \text{ or } x < 2
(1,2) | (x,y) = (1,2)
(1,2), (3,4) | (3,4), (1,2)
\begin{pmatrix} -1/3 \\ 2/3 \end{pmatrix} | \begin{bmatrix} -\frac13 \\ \frac{4}{6} \end{bmatrix}
\begin{pmatrix} 1 \\ 2 \end{pmatrix} | (1, 2)
\text{(C)} | C
\text{Evelyn} | \textbf{evelyn}
\text{odd} | Odd
52_8 | 52_{8}
52_8 | 52
\$18.90 | 18.9
864 \mbox{ inches}^2 | 864
28 | 28 cm
\frac{270}7\text{ degrees} | \frac{270}{7}^{\circ}
50\% | 50
50\% | \frac12
\emptyset | \{\}
4.5e33 | 4.5 \times 10^{33}
3e-5 | 3 \times 10^{-5}
1.5e-3 | \frac{3}{2000}
2e-1 | -1 + 2e
(1e3, 2) | (10^3, 2)
(-\infty, 1) \cup (2, \infty) | \{x \in \mathbb{R} : x < 1 \text{ or } x > 2\}
\{y \mid y \ge 0\} | [0, \infty)
\{x \mid x > 1 \text{ and } x < 3\} | (1, 3)
\textbf{(C)}\ 12 | 12
\textbf{(C)}\ 12 | C
\textbf{(C)}\ \frac12 | (C) 0.5
12 | \text{(C) } 12
D | D. 45
\sin\theta = \frac35 | 0.6
AB:BC = 2 | 2
3x^2 | \frac{dy}{dx} = 3x^2
\frac{dy}{dx} + y = 0 | y = -\frac{dy}{dx}
y'' + y = 0 | y^{\prime\prime} = -y
\frac{d}{2} + d_1 | d_{1} + 0.5d
I^2 T | T I \cdot I
2pqrs | pqrs + qpsr
9.8 | 9.8 m/s^2
15 | 15 m
12\,N | 12
4 pm | 4:00 \text{ P.M.}
2x + 1 > y | y - 1 < 2x
(1,5; 2) | (1,5;2)
x=1, y=2 | (1, 2)
(a, b) = (2, 9) | (b, a) = (9, 2)
\lceil n/2 \rceil | \lfloor (n+1)/2 \rfloor
[\frac{n}{2}] | \lfloor n/2 \rfloor
\gcd(m, n) | \gcd(n, m+n)
\text{lcm}(a, b) | \frac{ab}{\gcd(a, b)}
6 | \gcd(12, 18)
(-1)^n | \cos(\pi n)
\max\{a, b\} | \frac{a + b + |a - b|}{2}
2 | x \approx 2
\frac13 | \frac{1}{3} \approx 0.33
"""
UNEQUAL = r"""
\frac{1}{3} | 0.333333333
\pi | 3.14159265358979
10^{-100} | 0
10^{-100} | 10^{-101}
\sqrt{2} \cdot 10^{-70} | 0
10^{100} | 10^{100}+1
0.1234567 | 0.1234568
2 | 2 2/3
\frac{22}{3} | 2 2/3
4 | 4\sqrt(2)
4 | 4x
4 | 4\pi
4 | 4!
4 | 4 \text{ million}
4 | 4 \text{ or more}
4 | 4\text{i}
4 | x > 4
4 | x \neq 4
4 | 3 = 4
4 | 4, 4
4 | 4 5
4 | \text{not } 4
4 | 4 +
4 | 4)
x | |x|
x | \sqrt{x^2}
3R^2 | 3r^2
x + y | 2x
y = 2x + 3 | x = 2y + 3
y = 2x + 3 | 0 = 0
x=1, y=2 | x=2, y=1
(3,4] | (3,4)
(3,4) | 3, 4
(1,2,3) | (1,2)
(2,\infty) | x \ge 2
(0,9) \cup (9,36) | (0,36)
1,1,2 | 1,2,2
\begin{pmatrix} 1 & 2 \\ 3 & 4 \end{pmatrix} | \begin{pmatrix} 1 & 3 \\ 2 & 4 \end{pmatrix}
52_8 | 52_9
52_8 | 42
4:30 | 2:15
4 \text{ p.m.} | 4 \text{ a.m.}
50\% | 5000\%
\infty | \frac{1}{0}
\infty | -\infty
1 | \frac{0}{0}
1 | 99999999!
7.2e15 | 7.2 \times 10^{14}
7.2e15 | 108e
2e-1 | 0.2
\{x \in \mathbb{Z} \mid 1 \le x < 6\} | [1, 6)
\{x \mid 1 \le x < 6\} | (1, 6)
B | \text{(C) } 14
B | (B) \text{ or } (C)
B | (B), (C)
\textbf{(C)}\ 12 | (B) 12
\textbf{(C)}\ 12 | (C) 13
x + y = 5 | 5
y' = 3y | y'' = 3y
y' = 3y | y = 3y
y' = 3y | 3y
f'(x) | f(x)
\frac{d^2y}{dx^2} | \frac{dy}{dx}
\frac{\partial u}{\partial t} | 0
\frac{d}{dx} x^2 | x
A^T | A
I^2 | -1
\gamma | \Gamma
n!! | (n!)!
1 \pmod 3 | 1 \pmod 3 + 0
ABC | ACB
east | seat
3 | 3 abcd
2 m | 2
5 \text{ m} | 5 \text{ cm}
4 pm | 4 am
x < 4 | -x < -4
x + y \le 5 | x + y < 5
x + y \le 5 | x + y \ge 5
(a, b) = (2, 9) | a = 9, b = 2
(a, b) = (2, 9) | (b, a) = (2, 9)
x=1, y=2 | 2, 1
\lfloor x \rfloor | x
\lfloor n/100 \rfloor | 0
[\frac{n}{2}] | \frac{n}{2}
\lfloor \log_2 n \rfloor + 1 | \lceil \log_2 n \rceil
\gcd(m, n) | 1
\text{lcm}(a, b) | ab
n \bmod 3 | n \bmod 6
|xy| | xy
|x - 100| | 100 - x
\max(x, 20) | 20
1 | 2^{2^{2^{2^{2^{2}}}}}
"""


def pairs(table):
    return [tuple(line.split(" | ")) for line in table.strip().splitlines()]


@pytest.fixture(scope="module")
def math():
    with closing(
        make_task(load_config(None, {"task.name": "math", "task.timeout": 2}).task)
    ) as task:
        yield task


def is_correct(task, gold, answer):
    return task.grade(f"So \\boxed{{{answer}}}.", {"answer": gold}).correct


@pytest.mark.parametrize(("gold", "answer"), pairs(EQUAL))
def test_equal(math, gold, answer):
    assert is_correct(math, gold, answer)


@pytest.mark.parametrize(("gold", "answer"), pairs(UNEQUAL))
def test_unequal(math, gold, answer):
    assert not is_correct(math, gold, answer)


@pytest.mark.parametrize(
    ("response", "answer"),
    [
        (r"\boxed{5} or $\boxed{7}$", "5, 7"),
        (r"\boxed{5}, that is, \boxed{7}", "7"),
        (r"\boxed{5}, \boxed{5}", "5"),
        (r"\fbox{\{1\}} and \boxed 7", r"\{1\}, 7"),
        (r"\boxed{5} but no: \boxed{\frac{1}{", None),
        (r"\boxed{}", None),
        ("It is 5.", None),
    ],
)
def test_extraction(math, response, answer):
    assert math.grade(response, {"answer": "0"}).answer == answer


def test_verdicts_are_the_same_from_threads_and_after_a_time_out(math):
    endless = r"\sum_{n=1}^{99999999} \sin(n^2)"
    cases = [*pairs(EQUAL), *pairs(UNEQUAL)]
    with ThreadPoolExecutor(16) as threads:
        late = threads.submit(is_correct, math, "1", endless)
        verdicts = list(threads.map(lambda pair: is_correct(math, *pair), cases))
        assert isinstance(late.exception(), TimeoutError)
    assert verdicts == [True] * len(pairs(EQUAL)) + [False] * len(pairs(UNEQUAL))
    assert is_correct(math, "2", r"\sqrt{4}")


def test_only_numbers_reach_sympys_python_parser(monkeypatch):
    """`sympify` of a string, and `parse_expr`, both end in `eval_expr`."""
    seen, handler = [], symbolic.make_handler()
    monkeypatch.setattr(sympy.parsing.sympy_parser, "eval_expr", lambda code, *_: seen.append(code))
    same = Comparison(lambda *request: handler(request))
    for gold, answer in [*pairs(EQUAL), *pairs(UNEQUAL)]:
        same(gold, answer)
    for text in [
        "__import__('os')",
        r"\text{exit()}",
        "f(x)",
        r"\operatorname{id}(1)",
        "x_{a.b}",
        "1E5",
    ]:
        handler(("1", text, ""))
    # The LaTeX parser hands over the numbers that its lexer has matched, and nothing else.
    assert seen
    assert [
        code for code in seen if not re.fullmatch(r"(Integer|Float) \('?[\dE.]+'? ?\)", code)
    ] == []


@given(
    st.lists(
        st.sampled_from([*"12x.,=<(){}[]^_ -/%", r"\frac", r"\pm", r"\text{", "\\\\"]), max_size=9
    )
)
def test_any_text_gets_a_verdict(math, pieces):
    assert not is_correct(math, "(77, 78]", "".join(pieces))
    assert not is_correct(math, "7779", "".join(pieces))


def test_a_gold_answer_that_cannot_be_read_is_found(math):
    golds = [r"\frac{1}{", r"\sqrt{2}", r"(1, \nonsense^)", r"\text{east}"]
    assert math.unreadable([{"answer": gold} for gold in golds]) == [0, 2]


def test_no_two_different_real_answers_are_confused(math, real_data):
    golds = sorted({row["answer"] for row in read_rows(real_data / "math500" / "test.jsonl")})
    equal = {pair for pair in pairwise(golds) if is_correct(math, *pair)}
    # Only a unit or spaces may tell two equal answers apart.
    assert [(a, b) for a, b in equal if squashed(tidy(a)) != squashed(tidy(b))] == []
