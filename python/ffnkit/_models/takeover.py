"""What a patched module holds: its plans, the facts that they rest on, and its tally in the report."""

import inspect
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch._subclasses import FakeTensor

from ffnkit._models import conditions
from ffnkit._models.compiling import constant, real
from ffnkit._models.expressions import Tensors
from ffnkit._models.facts import Facts, Modules
from ffnkit._models.hooks import unless_changed, with_unhooked_children
from ffnkit._models.install import TAKEOVER
from ffnkit._models.packed import Options, may_autocast
from ffnkit._models.plans import Plan
from ffnkit._models.signatures import Signature, likely_signatures, signature_of
from ffnkit._models.stand_ins import NotEquivalent

Planner = Callable[[nn.Module, Signature], tuple[Facts, Plan | str]]  # the string says why there is no plan
Traces = dict[Signature, tuple[Facts, Plan | str]]


@dataclass(slots=True)
class Ready:
    """A plan that can run now, but for any hooks on the children that it skips."""

    plan: Plan
    modules: Modules
    tensors: Tensors
    hooks: str | None


class Takeover:
    """Modules of one class and shape may have traces in `common`, so that they also share a compiled graph."""

    def __init__(self, planner: Planner, options: Options, common: Traces | None = None) -> None:
        self.planner, self.options = planner, options
        self.outcomes: Counter[str | None] = Counter()  # None, or why it fell back
        self.common: Traces = {} if common is None else common
        self.own: Traces = {}  # where the facts of a common one did not hold

    def __reduce__(self) -> Any:
        """A deep copy or a pickle traces its own module when it is first called, and counts for no report."""
        return Takeover, (self.planner, self.options)

    def _find(self, module: nn.Module, signature: Signature, may_trace: bool) -> tuple[Facts, Any, Modules, Tensors]:
        """The plan or why there is none, traced again if the module has changed."""
        if traced := self.own.get(signature) or self.common.get(signature):
            facts, plan = traced
            if (found := facts.find(module)) is not None:
                return facts, plan, found[0], found[1]
        if not may_trace:
            return Facts(), "it changes as it is traced", [], {}
        (self.own if signature in self.common else self.common)[signature] = self.planner(module, signature)
        return self._find(module, signature, False)

    def forget(self) -> None:
        self.own.clear()
        self.common.clear()

    def likely_plan(self, module: nn.Module) -> tuple[Facts, Plan, Modules, Tensors]:
        """For the input that the module is likely to get. Raises NotEquivalent if there is none."""
        reasons = []
        for signature in likely_signatures(module):
            facts, plan, modules, tensors = self._find(module, signature, True)
            if not isinstance(plan, str):
                return facts, plan, modules, tensors
            reasons.append(plan)
        raise NotEquivalent(min(reasons, key=_is_about_the_guess))

    def examine(self, module: nn.Module) -> Ready:
        """The same, but it also raises if no input would be taken as things are."""
        facts, plan, modules, tensors = self.likely_plan(module)
        if problem := conditions.types_problem((), tensors):
            raise NotEquivalent(problem)
        like = _stand_in_for_input(tensors)
        problem, hooks = conditions.children_problems(facts, modules, like)
        problem = problem or hooks or conditions.weights_problem(like.device, tensors) or _checked(facts, modules, like)
        if problem:
            raise NotEquivalent(problem)
        return Ready(plan, modules, tensors, None)

    def prepare(self, module: nn.Module, inputs: tuple[Any, ...], compiling: bool) -> Ready | str:
        if module.training:  # passes with and without gradients must agree there
            return "it is in training mode"
        signature = signature_of(inputs)
        if compiling:  # our tracer cannot run inside torch's, but it can run beside it
            torch._dynamo.comptime.comptime(
                lambda context: real(context, "self")._find(
                    real(context, "module"), constant(context, "signature"), True
                )
            )
        facts, plan, modules, tensors = self._find(module, signature, not compiling)
        if type(plan) is str:
            return plan
        x = inputs[0]
        problem, hooks = conditions.children_problems(facts, modules, x) if facts.children else (None, None)
        problem = (
            problem
            or conditions.types_problem(inputs, tensors)
            or (conditions.autocast_problem(x, tensors) if may_autocast() else None)
            or (_checked(facts, modules, x) if facts.checks else None)
            or (_why_refused(tensors, inputs) if compiling or type(x) is FakeTensor else None)
        )
        return problem or Ready(plan, modules, tensors, hooks)

    def count(self, reason: str | None, compiling: bool) -> None:
        """A compiled graph runs no Python, so there a call counts once, as it is compiled."""
        if compiling:
            torch._dynamo.comptime.comptime(lambda context: real(context, "self").count(real(context, "reason"), False))
        else:
            self.outcomes[reason] += 1

    def _run(self, module: nn.Module, ready: Ready, inputs: tuple[Any, ...]) -> Any:
        try:
            return ready.plan.run(module, ready.tensors, self.options, *inputs)
        except (TypeError, ValueError, RuntimeError) as refusal:  # it wrote nothing, and the original may do better
            return _why_refused(ready.tensors, inputs) or f"ffnkit could not take it ({str(refusal).partition(':')[0]})"

    def _run_under_hooks(self, module: nn.Module, original: Callable[..., Any], inputs: tuple[Any, ...]) -> Any:
        hooked = original(module, *inputs)
        ready = self.prepare(module, inputs, False)  # a hook may have changed anything
        ours = ready if isinstance(ready, str) else self._run(module, ready, inputs)
        if isinstance(ours, str):
            return hooked
        return unless_changed(ours, hooked, original(with_unhooked_children(module), *inputs))

    def forward(self, module: nn.Module, original: Callable[..., Any], arguments: Any, keywords: dict[str, Any]) -> Any:
        compiling = torch.compiler.is_dynamo_compiling()
        inputs = _positional(original, arguments, keywords) if keywords else arguments
        ready: Any = conditions.thread_problem(compiling) if inputs else "it was called with other arguments"
        ready = ready or self.prepare(module, inputs, compiling)
        if type(ready) is str:
            result = ready
        elif not ready.hooks:
            result = self._run(module, ready, inputs)
        elif not torch.compiler.is_compiling():
            self.count(ready.hooks, False)
            return self._run_under_hooks(module, original, inputs)
        else:
            result = ready.hooks

        if type(result) is str:
            self.count(result, compiling)
            return original(module, *arguments, **keywords)
        self.count(None, compiling)
        for child in ready.modules[1:]:  # the report has lines for those that were run with it
            if TAKEOVER in child.__dict__:
                child.__dict__[TAKEOVER].count(None, compiling)
        return result


def _is_about_the_guess(reason: str) -> bool:
    return any(words in reason for words in ("required positional", "to unpack", "another dimension"))


def _checked(facts: Facts, modules: Modules, x: Tensor) -> str | None:
    for index, check in facts.checks:
        if problem := check(modules[index], x):
            return problem
    return None


def _stand_in_for_input(tensors: Tensors) -> Tensor:
    """Like the first weight. Quantised ones go with an input of any dtype."""
    weight = next(iter(tensors.values()))
    return weight if isinstance(weight, Tensor) else torch.empty(0, dtype=torch.float32, device=weight.device)


def _why_refused(tensors: Tensors, inputs: tuple[Any, ...]) -> str | None:
    if problem := conditions.tensor_problem(inputs[0]):
        return f"its input {problem}"
    return conditions.weights_problem(inputs[0].device, tensors) or conditions.gradient_problem(inputs, tensors)


def _positional(function: Callable[..., Any], arguments: tuple[Any, ...], keywords: dict[str, Any]) -> tuple[Any, ...]:
    """The arguments of a method in order, or none if they do not simply continue the positional ones."""
    code = inspect.unwrap(function).__code__
    names = code.co_varnames[1 + len(arguments) : code.co_argcount][: len(keywords)]
    return (*arguments, *(keywords[name] for name in names)) if set(names) == set(keywords) else ()
