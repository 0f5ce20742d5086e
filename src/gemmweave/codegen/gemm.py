"""The source of a gemm kernel."""

from gemmweave.codegen.file import KernelFile, call_with, closure, copy_type, indent, tile_type
from gemmweave.codegen.recipe import Kernel
from gemmweave.codegen.wgmma import Shape
from gemmweave.ir.graph import Bits, Node, Operand, Output
from gemmweave.plan.gemm.plan import Feed, GemmPlan
from gemmweave.plan.program import Plan


def gemm_kernel(plan: GemmPlan, program: Plan) -> Kernel:
    return _GemmFile(plan, program).kernel()


class _GemmFile(KernelFile):
    def __init__(self, plan: GemmPlan, program: Plan) -> None:
        super().__init__(plan, "gemm", program)
        self.plan = plan

    def kernel(self) -> Kernel:
        plan, stage = self.plan, self.plan.stage
        self._plan_constants()
        feeds = [self._feed(index, feed) for index, feed in enumerate(plan.feeds)]
        sinks = [self.declare_store(*placed) for placed in zip(plan.stores, plan.offsets[2:], strict=True)]
        sinks += map(self.declare_reduction, plan.reductions)

        fetches: list[str] = []
        reads: dict[Node, str] = {operand: self._operand(operand, fetches) for operand in stage.operands}
        epilogue = self.epilogue(stage, reads, [(output.value, self.names[output]) for output in stage.written])
        sums = [[self._input_sums(*each)] for each in plan.summed_feeds.items()]
        loop = ["while (tiles.next()) {", *indent([*fetches, *call_with("tiles.multiply", epilogue, *sums)]), "}"]
        scratch = self.parameters.scratch(plan.split_scratch) if plan.split_scratch else "nullptr"
        k = self.parameters.depth(plan.k) if plan.run_time_k else str(plan.k)
        callee = f"gw::gemm<Plan>({', '.join(['p.size', k, scratch, *feeds])})"
        body = call_with(callee, closure("auto& tiles", [*sinks, *loop]))
        return self.finish(
            body, [Shape(plan.part[1], plan.side(True).dtype, plan.side(False).dtype, in_registers=False)]
        )

    def _plan_constants(self) -> None:
        plan = self.plan
        assert plan.warp_tile
        producer, consumer = plan.regrouped or (0, 0)
        self.constants(
            "plan",
            Mma=self.mma,
            Left=tile_type(plan.side(left=True)),
            Right=tile_type(plan.side(left=False)),
            n=plan.stage.width,
            weights=plan.weights,
            tile_rows=plan.tile[0],
            tile_cols=plan.tile[1],
            cluster_rows=plan.cluster[0],
            cluster_cols=plan.cluster[1],
            band=plan.band,
            splits=plan.split_k,
            split_warp_bytes=plan.split_warp_bytes if plan.split_k > 1 else None,
            warps=4 * plan.warpgroups,
            strips=plan.warp_tile[0],
            warp_cols=plan.warp_tile[1],
            part_strips=plan.part[0],
            part_cols=plan.part[1],
            piece=plan.piece,
            ahead=plan.ahead if plan.matrix_bytes else None,
            growth=plan.growth if plan.matrix_bytes else None,
            stages=plan.stages,
            stage_bytes=plan.stage_bytes,
            ring=plan.offsets[0],
            barriers=plan.offsets[1],
            producer_registers=producer,
            consumer_registers=consumer,
            swap=plan.swap,
            promote=plan.promote,
            pingpong=plan.schedule == "pingpong",
            multistage=not plan.specialised,
        )

    def _feed(self, index: int, feed: Feed) -> str:
        constants = self.constants(
            self.names.give((feed, "feed"), f"{self.names[feed.load]}_feed"),
            Tile=tile_type(feed.tile),
            Copy=copy_type(feed.copy, feed.tile),
            index=index,
            offset=feed.offset,
            left=feed.left,
        )
        return f"gw::Feed<{constants}>({self.source_of(feed.load, feed.tile, feed.copy)})"

    def _input_sums(self, output: Output, feed: Feed) -> str:
        above = sum(each.tile.rows for each in self.plan.feeds if each.left == feed.left and each.offset < feed.offset)
        constants = self.constants(self.names[output], first_row=above, rows=feed.tile.rows, left=feed.left)
        tensor = self.parameters.tensor(output, swapped=not output.has_rows)
        return f"tiles.template input_sums<{constants}>({tensor})"

    def _operand(self, operand: Operand, fetches: list[str]) -> str:
        """How the epilogue reads it. What must happen before the mainloop goes into `fetches`."""
        swap, name = self.plan.swap, self.names[operand]
        by_row, by_col = self.plan.oriented(self.graph.by_row(operand), operand.width != 1)
        tensor = self.parameters.tensor(operand, swap)
        if isinstance(operand, Bits) and by_col:
            fetches.append(f"gw::prefetch_bits({tensor}, tiles.mine());")
            return self.load_matrix(operand)
        if by_row and by_col:
            run = 1 if swap else self.run_of(operand)
            fetches.append(f"auto {name} = gw::fetch_matrix<Plan, /*Run=*/{run}>({tensor}, tiles.mine());")
            return f"{name}.read(at)"
        kind = "columns" if by_col else "rows" if by_row else "one"
        fetches.append(f"const auto {name} = gw::fetch_{kind}({tensor}, tiles.mine());")
        return name if kind == "one" else f"{name}.read(at)"
