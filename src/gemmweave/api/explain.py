"""A compiled variant, in words."""

from collections.abc import Sequence

from gemmweave.api.arguments import Value
from gemmweave.api.training import Saved, Step
from gemmweave.kernels.codegen.outline import Outline
from gemmweave.kernels.families import family_of
from gemmweave.kernels.family import Description
from gemmweave.kernels.planning.plan import KernelPlan
from gemmweave.partition.search import reason_for_cut
from gemmweave.runtime.geometry import Geometry
from gemmweave.runtime.nvrtc import Binary
from gemmweave.runtime.variants import Variant


def explain(variant: Variant, geometry: Geometry) -> str:
    whole, count = variant.plan, len(variant.kernels)
    batch = f", batch {geometry.batches}" if geometry.batches > 1 else ""
    size = whole.workspace_bytes(geometry.rows, geometry.batches)
    workspace = f"{size} bytes of" if size else "no"
    lines = [
        f"{geometry.graph.name} for {whole.arch}, at M={geometry.rows}{batch}: "
        f"fused into {count} kernel{'s' if count > 1 else ''}, with {workspace} workspace",
        *(f"  {line}" for line in Outline(geometry.graph).formulas()),
    ]
    if variant.tuned_for:
        lines.append("The plan was tuned, for M from {} to {}.".format(*variant.tuned_for))
    if 0 < whole.round_rows < geometry.rows * geometry.batches:
        lines.append(f"The kernels take the rows in rounds of {whole.round_rows}, which bounds the workspace.")
    if len(geometry.launches) > 1:
        lines.append(f"Launched {len(geometry.launches)} times a call: the leading axes' strides fold no further.")
    cut_problem = whole.problem.at(max(geometry.rows, 1), whole.problem.batches)
    firsts = {main.kernels()[0]: index for index, main in enumerate(whole.main_kernels)}
    for plan, kernel, binary in zip(whole.kernels, variant.kernels, variant.binaries, strict=True):
        if index := firsts.get(plan):
            lines += ["", f"Cut here: {reason_for_cut(cut_problem, *whole.steps[index - 1 : index + 1])}."]
        outline, family = Outline(plan.problem.graph), family_of(plan)
        facts = family.describe(plan, outline)
        if plan in whole.main_kernels:
            if len(whole.main_kernels) > 1:
                facts = [("computes", formula) for formula in outline.formulas()] + facts
            facts += _resources(plan, binary)
        multiplies = family.on_tensor_cores and outline.graph.factors
        units = plan.problem.gpu.instruction.name if multiplies else "CUDA cores"
        width = max(len(label) for label, _ in facts)
        lines += ["", f"{kernel.name}, on {units}", *(f"  {label:{width}}  {text}" for label, text in facts)]
    return "\n".join(lines)


def explain_step(step: Step, values: Sequence[Value]) -> str:
    passes = step.passes(values, Saved.SPENDS)
    (forward, inputs), results = passes[0], len(step.differentiable)
    saved = forward.function.outputs(*inputs)[results:]
    compiled = [each.function.compile(*given) for each, given in passes]
    counts = [len(each.plan.kernels) for each in compiled] + [0]
    heading = (
        f"A training step of {step.trace.graph.name} takes {counts[0]} + {counts[1]} kernels. Beside its arguments and "
        f"results it saves {sum(each.nbytes for each in saved)} bytes, in {len(saved)} arrays."
    )
    parts = (f"{title}: {each.explain()}" for title, each in zip(("Forward", "Backward"), compiled, strict=False))
    return "\n\n".join([heading, *parts])


def _resources(plan: KernelPlan, binary: Binary) -> Description:
    used = binary.registers or f"about {plan.registers}"
    if plan.register_split:
        used = "{} in the producer, and up to {} in the others,".format(*plan.register_split)
    return [
        ("shared memory", f"{plan.shared_bytes} of {plan.problem.gpu.shared_limit(plan.blocks_per_sm)} bytes"),
        ("registers", f"{used} a thread" + (f"; slow, since {binary.flaw}" if binary.flaw else "")),
        ("plan", str(plan.choices)),
    ]
