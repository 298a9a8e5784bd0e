"""Random programs, as Python source, that have one right answer.

Floats are small multiples of a quarter, on which sums and products are exact in any order, so comparisons, casts and
cancellation cannot amplify a legitimate difference in rounding. What does round is only moved about and returned.
"""

import dataclasses
import math
import random
import re
import string
import textwrap
from dataclasses import dataclass

import torch

from conformance.comparison import duplicate

# A template's fields are filled at random. The first tensor field is the subject.
#   tensors without rounding: {x} {y} any, {f} {g} float, {i} {j} integer, {b} bool
#   {r} any tensor; {u} one that may be written; {z} a float whose zeros have a defined sign
#   {d} {e} axes of the subject; {k} {l} small integers; {p} a positive one; {c} a scalar; {n} {m} sizes
VIEWS = """
    {r}.transpose({d}, {e}); {r}.movedim({d}, {e}); {r}.unsqueeze({d}); {r}.squeeze({d}); {r}.select({d}, {k})
    {r}[{k}:]; {r}[:{k}]; {r}[..., {k}:{l}]; {r}[..., ::{p}]; {r}[:, {k}::{p}]; {r}[{k}]; {r}[None, ..., {k}]
    {r}[..., :{n}]; {r}[{n}:]; {r}.narrow({d}, 0, {n}); {r}.diagonal({k}, {d}, {e}); {r}.chunk({p}, {d})[-1]
    {r}.split({p}, {d})[0]; {r}.flatten(); {r}.reshape(-1, {r}.shape[{d}]); {r}.view(-1); {r}.contiguous()
    {r}.reshape({r}.shape[{d}], -1); {r}.detach()
"""
OVERLAPPING_VIEWS = "{r}.expand({n}, *{r}.shape); {r}.unfold({d}, 2, {p}); {r}.unsqueeze(-1).expand(*{r}.shape, {p})"
COPIES = """
    {r}.clone(); {r}.flip({d}); {r}.roll({k}, {d}); {r}.roll({n}, {d}); {r}.repeat_interleave({p}, {d}); {r}.tile({p})
    {r}.tril({k}); {r}.triu({k}); F.pad({r}, ({k}, {l})); F.pad({r}, ({n}, 1), value=1); {r}.neg(); {r}.abs()
"""
ARITHMETIC = """
    {x} + {y}; {x} - {y}; {x} * {y}; {f} + {g}; {f} * {g}; {f} - {f}; {x} + {c}; {c} - {x}; {x} * {c}; {f} / 2
    {x} + {n}; {x} * {n}; torch.add({x}, {y}, alpha={k}); torch.maximum({x}, {y}); torch.minimum({x}, {y})
    {x}.relu(); {x}.clamp({k}, {l}); {x}.clamp(max={n}); {x}.square(); {f}.floor(); {f}.ceil(); {f}.round()
    {f}.trunc(); {x}.sign(); {f}.nan_to_num(1, 2, -2); {f} % 2; {f}.fmod(2); {f} // 2
    {i} // {j}.clamp(min=0); {i} % {j}.clamp(min=0); {i} // -3; {i} % -3; {i} // {n}; {i} % {p}
    {i}.div({p}, rounding_mode="trunc"); {i}.fmod(-3); {i} & {j}; {i} | {j}; {i} ^ {k}; ~{i}; {i} >> {p}; {i} << {p}
    {x} < {y}; {x} >= {y}; {x} == {y}; {x} != {c}; {x} > {c}; {x} <= {n}; {f}.isnan(); {f}.isinf(); ~{b}
    torch.logical_and({x}, {y}); torch.where({b}, {x}, {y}); torch.where({x} > 0, {x}, {c}); {x}.masked_fill({b}, {k})
    torch.cat([{x}, {y}], {d}); torch.stack([{x}, {y}], {d}); {f} @ {g}; {f} @ {g}.transpose(-1, -2)
"""
# These return their subject if it has the dtype already.
CASTS = "{x}.float(); {x}.double(); {x}.bool(); {i}.long(); {i}.int(); {i}.to(torch.uint8); {i}.to(torch.int8)"
# A float outside an integer type has no defined value in it.
GUARDED_CASTS = """
    {f}.nan_to_num(0, 9, -9).long(); {f}.nan_to_num(0, 9, -9).to(torch.int16); {i}.clamp(0, 9).float()
    {f}.half().float(); {f}.bfloat16().float()
"""
REDUCTIONS = """
    {x}.sum(); {x}.sum({d}); {x}.sum({d}, keepdim=True); {x}.amax({d}); {x}.amin({d}, keepdim=True); {x}.max()
    {x}.max({d}).indices; {x}.argmin({d}); {x}.argmax(); {x}.any({d}); {x}.all(); {i}.prod({d}); {x}.cumsum({d})
    {x}.cummax({d}).values; {x}.count_nonzero({d}); {x}.sort({d}).values; {x}.argsort(dim={d}, stable=True)
    {x}.topk({p}, {d}).values
"""
INDEXING = """
    {x}[{i}.long()]; {x}[{i}.long() % {x}.shape[0]]; {x}[..., {i}.long().clamp(-2, 1)]; {x}[{b}]; {x}[{x} > {c}]
    {x}.index_select({d}, {i}.flatten().long().clamp(0, {p})); {x}.gather({d}, {i}.long() % {x}.shape[{d}])
    {x}.scatter_add({d}, {i}.long() % {x}.shape[{d}], {x}); {x}.nonzero(); {x}[torch.arange({n})]
    torch.arange({n}); torch.arange({m}, {n}, -1); torch.full(({n}, {m}), {c}); {x}.new_ones({n}); torch.zeros_like({x})
    F.interpolate({f}[None], scale_factor=2.3); F.interpolate({f}[None], size={n})
"""
ROUNDING = """
    {f}.exp(); {f}.tanh(); {f}.sigmoid(); {f}.log(); {f}.sqrt(); {z}.rsqrt(); {f}.sin(); {f}.erf(); {f}.softmax({d})
    {f}.logsumexp({d}); {f}.mean({d}); {x} / 3; {x} / {n}; {x} / {z}; {z}.reciprocal(); {x} * 0.1
    {f} * math.sqrt({n})
"""
# A source is cloned if it may overlap its destination, because the result would then depend on the order of writing.
WRITES = """
    {u}.add_({y}); {u}.mul_({y}); {u}.sub_({c}); {u}.mul_({k}); {u}.copy_({y}); {u}.fill_({k}); {u}.zero_(); {u}.neg_()
    {u}.relu_(); {u}.clamp_({k}, {l}); {u}.masked_fill_({b}, {k}); {u}.add_({n}); {u}[{k}] = {l}; {u}[..., {k}:] = {l}
    {u}[:{n}] += 1; {u}[..., ::2] *= 2; {u}[{k}] = {y}; {u}[{b}] = {k}; {u}[{i}.long().clamp(-2, {p})] = {k}
"""
SIZES = """
    {s}; {s}; {s}; ({s} - 1); ({s} + {t}); ({s} // 2); (({s} + 1) // 2); ({s} % 3); (-{s} // 2 + {t}); (2 * {s})
    min({s}, {t}); max({s} - 2, 0); int({s} * 0.7); math.ceil({s} / 3)
"""
# In eager, the sign of a zero from these depends on its place in a vector, on a tie's order, or on the BLAS kernel.
CHOOSES_A_ZERO = re.compile(r"\.(maximum|minimum|amax|amin|max|sort|topk)\(|@")

FAMILIES = {
    VIEWS: 5,
    OVERLAPPING_VIEWS: 0.5,
    COPIES: 2,
    ARITHMETIC: 7,
    CASTS: 1,
    GUARDED_CASTS: 1,
    REDUCTIONS: 2.5,
    INDEXING: 2,
    ROUNDING: 1.5,
    WRITES: 4,
}
INTEGERS = (torch.int64, torch.int64, torch.int32, torch.int16, torch.int8, torch.uint8)
MOST_ELEMENTS = 5000
NAMESPACE = {
    "__name__": "program",
    "torch": torch,
    "F": torch.nn.functional,
    "math": math,
    "nan": math.nan,
    "inf": math.inf,
}


@dataclass(frozen=True)
class Statement:
    text: str
    defines: str | None = None
    # An operator whose result is unused must still raise.
    discarded: bool = False

    @property
    def uses(self):
        return set(re.findall(r"\b[xv]\d+\b", self.text))

    def __str__(self):
        return f"{self.defines} = {self.text}" if self.defines else self.text


@dataclass(frozen=True)
class Program:
    statements: tuple[Statement, ...]
    calls: tuple[tuple[torch.Tensor, ...], ...]  # The first is the example.

    @property
    def source(self):
        used = {name for statement in self.statements for name in statement.uses}
        results = [
            one.defines for one in self.statements if one.defines and one.defines not in used and not one.discarded
        ]
        body = [*map(str, self.statements), f"return [{', '.join(results)}]"]
        return f"def model({', '.join(_input_names(self.calls[0]))}):\n" + "".join(f"    {line}\n" for line in body)

    @property
    def function(self):
        scope = dict(NAMESPACE)
        exec(self.source, scope)
        return scope["model"]

    def as_test(self, name):
        calls = "".join(f"    ({', '.join(map(_literal, call))},),\n" for call in self.calls)
        body = textwrap.indent(f"{self.source}\nassert_same_as_eager(\n    model,\n{calls})\n", "    ")
        imports = "import math\nfrom math import inf, nan\n\nimport torch\nimport torch.nn.functional as F\n"
        return f"{imports}\nfrom sameness import assert_same_as_eager\n\n\ndef {name}():\n{body}"


def generate(seed):
    chance = random.Random(seed)
    calls = _draw_calls(chance)
    author = _Author(chance, calls[:2])
    length = chance.randint(3, 20)
    while len(author.statements) < length:
        author.try_a_statement()
    statements = tuple(author.statements)
    return Program(statements, tuple(call for call in calls if _stays_exact(statements, call, author.rounded)))


def shrink(program, fails):
    """A program that still fails, but from which no single call or statement can be taken."""
    for smaller in _smaller(program):
        if fails(smaller):
            return shrink(smaller, fails)
    return program


def _smaller(program):
    for number in range(1, len(program.calls)):
        yield dataclasses.replace(program, calls=program.calls[:number] + program.calls[number + 1 :])
    for victim in reversed(program.statements):
        gone, kept = {victim.defines}, []
        for statement in program.statements:
            if statement is victim or statement.uses & gone:
                gone.add(statement.defines)
            else:
                kept.append(statement)
        if kept and _run(kept, program.calls[0])[1] is None:
            yield dataclasses.replace(program, statements=tuple(kept))


class _Author:
    """Adds statements that eager accepts on two calls of different sizes, so that few fit by coincidence."""

    def __init__(self, chance, probes):
        self.chance, self.probes = chance, probes
        self.statements = []
        self.inputs = _input_names(probes[0])
        self.values = dict(zip(self.inputs, probes[0], strict=True))
        self.owner = {name: name for name in self.inputs}  # Of the memory that a value may lie in.
        self.rounded, self.overlapping = set(), set()
        self.unsigned = set()  # The owners of memory whose zeros may have either sign.

    def try_a_statement(self):
        [family] = self.chance.choices(list(FAMILIES), list(FAMILIES.values()))
        template = self._one_of(family)
        fields = {}
        for _, field, _, _ in string.Formatter().parse(template):
            if field and field not in fields:
                fields[field] = self._fill(field, fields)
        if None in fields.values():
            return
        subject = self._subject(fields)
        if family is WRITES:
            if self._casts_float_to_integer(subject, fields.get("y")):
                return
            for field in set(fields) & set("ybi"):
                fields[field] += ".clone()" * (self.owner[fields[field]] == self.owner[subject])
        name = None if family is WRITES else f"v{len(self.statements)}"
        statement = Statement(template.format(**fields), name, discarded=self.chance.random() < 0.1)
        rounded = self.rounded | ({name} if family is ROUNDING or subject in self.rounded else set())
        runs = [_run([*self.statements, statement], probe, rounded) for probe in self.probes]
        if any(error for _, error in runs):
            return
        self.statements.append(statement)
        self.values, self.rounded = runs[0][0], rounded
        shares = family in (VIEWS, OVERLAPPING_VIEWS, CASTS)
        self.owner[name] = self.owner[subject] if shares else name
        if CHOOSES_A_ZERO.search(template) or any(self.owner.get(text) in self.unsigned for text in fields.values()):
            self.unsigned.add(self.owner[name or subject])
        if family is OVERLAPPING_VIEWS or (shares and subject in self.overlapping):
            self.overlapping.add(name)

    def _fill(self, field, fields):
        if field in "de":
            rank = max(1, self.values[subject].dim()) if (subject := self._subject(fields)) else 1
            return str(self.chance.randrange(-rank, rank))
        if field in "nm":
            return self._one_of(SIZES).format(s=self._size(), t=self._size())
        scalars = {"k": range(-2, 4), "l": range(-2, 4), "p": range(1, 4), "c": (0, 1, -1, 2, 0.0, 0.5, -1.5, 1.0)}
        if field in scalars:
            return str(self.chance.choice(scalars[field]))
        names = [name for name in self.values if self._suits(field, name)]
        # Recent values are likelier, which makes chains for the compiler to fuse.
        return self.chance.choices(names, [1.4**age for age in range(len(names))])[0] if names else None

    def _suits(self, field, name):
        if field == "r" or name in self.rounded:
            return field == "r"
        is_float, is_bool = self.values[name].is_floating_point(), self.values[name].dtype == torch.bool
        return {
            **dict.fromkeys("xy", True),
            **dict.fromkeys("fg", is_float),
            **dict.fromkeys("ij", not is_float and not is_bool),
            "b": is_bool,
            "u": name not in self.overlapping,
            "z": is_float and self.owner[name] not in self.unsigned,
        }[field]

    def _subject(self, fields):
        return next((text for text in fields.values() if text in self.values), None)

    def _casts_float_to_integer(self, destination, source):
        return source and self.values[source].is_floating_point() and not self.values[destination].is_floating_point()

    def _size(self):
        name = self.chance.choice([name for name, value in self.values.items() if value.dim()])
        return f"{name}.shape[{self.chance.randrange(self.values[name].dim())}]"

    def _one_of(self, templates):
        return self.chance.choice(re.split(r"\s*[;\n]\s*", templates.strip()))


class _Unsuitable(Exception):
    """A value is too large, or has been rounded although later statements may depend on its last bit."""


def _run(statements, call, rounded=None):
    """The values by name, and the error that stopped the run. Given the names that may round, it watches the rest."""
    values = dict(zip(_input_names(call), duplicate(call), strict=True))
    try:
        for statement in statements:
            exec(str(statement), dict(NAMESPACE), values)
            for name in [statement.defines] if statement.defines else values:
                if rounded is not None and not _suitable(values[name], name in rounded):
                    raise _Unsuitable
    except Exception as error:
        return values, error
    return values, None


def _suitable(value, may_round):
    # Eager's `expand` of an empty tensor lets a negative size through, and what follows from that is not defined.
    if value.numel() > MOST_ELEMENTS or value.dim() > 5 or min(value.shape, default=0) < 0:
        return False
    if may_round or not value.is_floating_point():
        return True
    # 14 bits, so that float32 holds the sum of a thousand such values.
    steps = value.nan_to_num(0, 0, 0) * 64
    return bool(((steps == steps.round()) & (steps.abs() <= 2**14)).all())


def _stays_exact(statements, call, rounded):
    return not isinstance(_run(statements, call, rounded)[1], _Unsuitable)


def _draw_calls(chance):
    dtypes = [torch.float32, chance.choice([torch.float32, torch.float64, torch.bool]), chance.choice(INTEGERS)]
    axes = [chance.choice(["ab", "ab", "cab"]), *chance.choices(["ab", "ab", "b", "ba", "a1", "bc", ""], k=2)]
    transposed = [len(names) > 1 and chance.random() < 0.15 for names in axes]

    def call(sizes, share_of_extremes):
        size_of = dict(zip("abc1", [*sizes, 1], strict=True))
        shapes = [[size_of[name] for name in names] for names in axes]
        tensors = [_draw_tensor(chance, *pair, share_of_extremes) for pair in zip(shapes, dtypes, strict=True)]
        return tuple(x.mT.contiguous().mT if flag else x for x, flag in zip(tensors, transposed, strict=True))

    def with_a(size):
        return chance.sample([size, chance.randint(1, 5), chance.randint(2, 5)], 3)

    return [
        call([chance.randint(1, 5) for _ in range(3)], chance.choice([0, 0.1])),
        call(chance.sample(range(3, 8), 3), 0),
        # Longer than a vector, with a remainder.
        call(with_a(chance.choice([17, 35])), 0.05),
        call(with_a(3), 0.3),
        call(with_a(1), 0.1),
        call(with_a(0), 0),
    ]


def _draw_tensor(chance, shape, dtype, share_of_extremes):
    if dtype.is_floating_point:
        ordinary, extremes = [quarters / 4 for quarters in range(-12, 13)], [math.nan, math.inf, -math.inf, -0.0, 0.0]
    elif dtype == torch.bool:
        ordinary = extremes = [False, True]
    else:
        limits = torch.iinfo(dtype)
        ordinary, extremes = range(max(limits.min, -3), 4), [limits.min, limits.min + 1, limits.max - 1, limits.max]
    pools = (extremes if chance.random() < share_of_extremes else ordinary for _ in range(math.prod(shape)))
    return torch.tensor([chance.choice(pool) for pool in pools], dtype=dtype).reshape(shape)


def _input_names(call):
    return [f"x{number}" for number in range(len(call))]


def _literal(tensor):
    if not tensor.is_contiguous():
        return f"{_literal(tensor.mT)}.mT"
    return f"torch.tensor({tensor.flatten().tolist()}, dtype={tensor.dtype}).reshape({list(tensor.shape)})"
