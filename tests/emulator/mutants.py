"""The mutants of the device library: for each header, changes of one place that the emulator must catch.

These synchronisations have none, since the emulator passes without them:

- Those for speed: a chain's waits for its turn, its releases of a slot that the next block would free anyway, its wgmma
  waits around loops that only keep ptxas from serialising, `let_next_kernel_start` and setmaxnreg.
- Those that order global memory, where it tracks no races: the fences and the warp sync of pipeline/counter.cuh, the
  warp sync of ColumnSums, and stream-K's second slot, which neither of its two orders of the blocks needs.
- Those that keep a warp's lanes together, since it runs no other warp while any lane can move: the warp syncs of
  gemm/specialized.cuh and of `sync_cluster`.
"""

from typing import NamedTuple


class Mutant(NamedTuple):
    old: str  # it occurs once in the header, white space aside
    new: str
    program: str  # in programs.py
    report: str  # a pattern for the failure, so that the mutant fails for its own reason


IN_FLIGHT = "races with a copy that has not been waited for"
STILL_READ = "races with a wgmma or a store that is still reading"
UNWRITTEN = "finds nothing written there"
UNORDERED = "races with thread"
RACE = f"{IN_FLIGHT}|{STILL_READ}|{UNWRITTEN}|{UNORDERED}"
UNFENCED_WRITE = "needs a proxy fence after the write"
UNFENCED_READ = "no proxy fence after the read"
UNFENCED_BARRIER = "no proxy fence after its initialisation"
NO_BARRIER = "never initialised"
UNSETTLED = "a sum is read while its wgmma has not been waited for"
TOO_EARLY = "before the wait for earlier kernels"
DEADLOCK = "deadlock"
OUT_OF_STEP = f"{DEADLOCK}|more arrivals|{RACE}"  # a barrier is a phase ahead of someone who uses it
LEFT = "shared memory is used after it has left"
ABANDONED = "a cp.async has not been waited for"
# The emulator tracks no races in global memory. It poisons the workspace, and runs the blocks in both orders.
WRONG = "mismatches=[1-9]"

FENCE = "ptx::fence_async_proxy();"
EARLIER = "ptx::wait_for_earlier_kernels();"
SYNC = "ptx::sync_block();"


def without(text, program, report, *, after="", before=""):
    """Deletes the text. Where it occurs several times, what it comes `after` or `before` says which is meant."""
    return Mutant(f"{after} {text} {before}", f"{after}\n{before}", program, report)


def too_short(wait, program, *, before=""):
    """Lets a wait for sums leave a group pending. Without the whole call, a late wgmma would write to a dead frame."""
    weaker = wait.replace("<1>", "<2>").replace("<0>", "<1>")
    return Mutant(f"{wait} {before}", f"{weaker} {before}", program, UNSETTLED)


BY_HEADER = {
    "team.cuh": {
        "a cluster meets block by block": Mutant("ptx::sync_cluster();", SYNC, "gemm, cluster", NO_BARRIER),
        "a lone block does not meet": without(f"if constexpr (Blocks == 1) {SYNC}", "gemm", NO_BARRIER),
        "a warp does not meet": without("ptx::sync_warp();", "gemm, row store", RACE, after="void sync() {"),
        "a warpgroup does not meet": without("ptx::sync_threads(barrier(), size);", "chain, parked", RACE),
        "warpgroups share a barrier": Mutant("2 + warp_index() / 4", "2", "chain, parked", OUT_OF_STEP),
        "a block does not meet": without("ptx::sync_threads(1, size);", "multistage", RACE),
    },
    "pipeline/ring.cuh": {
        "a stale phase": Mutant("phase ^= 1", "phase ^= 0", "chain", OUT_OF_STEP),
        "a stale phase after a skip": without("phase ^= (index + count) / Stages & 1;", "gemm, ping-pong", OUT_OF_STEP),
        "no wait for an empty stage": without(
            "ptx::barrier_wait(empty(next.index), next.phase ^ 1);", "gemm", "more arrivals", before="// passes"
        ),
        "no wait for the last stages": without(
            "ptx::barrier_wait(empty(next.index), next.phase ^ 1);", "gemm, cluster", LEFT, after="next.advance()) {"
        ),
        "no wait for a full stage": without("Copy::take_over(full(next.index), next.phase);", "gemm", RACE),
        "a stage is free one release early": Mutant(
            "(stage), releases)", "(stage), releases - 1)", "gemm", OUT_OF_STEP
        ),
        "no release": Mutant("ptx::barrier_arrive(ticket);", ";", "gemm", DEADLOCK),
        "no release in a cluster": Mutant("ptx::barrier_arrive_at(ticket, lane());", ";", "gemm, cluster", DEADLOCK),
        "releases stay in their block": Mutant("_at(ticket, lane())", "(ticket)", "gemm, cluster", OUT_OF_STEP),
        "no wait for a turn": without("ptx::barrier_wait(turn(team), phase);", "gemm, ping-pong", OUT_OF_STEP),
        "no turn is passed": Mutant("ptx::barrier_arrive(turn(team));", ";", "gemm, ping-pong", DEADLOCK),
    },
    "pipeline/roles.cuh": {
        "producers do not wait for earlier kernels": without(EARLIER, "gemm", TOO_EARLY, before="return produce"),
        "consumers do not wait for earlier kernels": without(EARLIER, "gemm", TOO_EARLY, before="ptx::let_next"),
    },
    "pipeline/copy.cuh": {
        "no wait to take a stage over": without(
            "ptx::barrier_wait(barrier, phase);", "gemm", RACE, after="take_over(u32 barrier, int phase) {"
        ),
        "no TMA wait": without(
            "ptx::barrier_wait(barrier, phase);", "chain", IN_FLIGHT, before="} template <int Pending>"
        ),
        "no TMA wait for a stage": without(
            "wait(barrier, phase);", "multistage, sm_120", IN_FLIGHT, after="wait_stage(u32 barrier, int phase) {"
        ),
        "a barrier count too high": Mutant(
            "barrier_init(barrier, 1)",
            "barrier_init(barrier, 2)",
            "chain",
            r"deadlock.*barrier at pipeline/copy.cuh:\d+",
        ),
        "too many bytes expected": Mutant("(barrier, Tile::bytes)", "(barrier, Tile::bytes + 16)", "chain", DEADLOCK),
        "no bytes expected": Mutant("(barrier, Tile::bytes)", "(barrier, 0)", "chain", IN_FLIGHT),
        "no arrival of the producers beside TMA's": without(
            "if (!Team::leads()) ptx::barrier_arrive(barrier);", "ring, mixed copies", DEADLOCK
        ),
        "a barrier count too low": Mutant(
            "(barrier, Team::size)", "(barrier, Team::size - 1)", "chain, sm_80", OUT_OF_STEP
        ),
        "an arrival that does not wait for cp.async": Mutant(
            "copy_async_arrive(barrier)", "barrier_arrive(barrier)", "chain, sm_80", IN_FLIGHT
        ),
        "cp.async is not handed over": without("close(barrier);", "ring, cp.async", DEADLOCK, before="} private:"),
        "no fence after a cut chunk": without("ptx::fence_block();", "chain, cut chunks", UNORDERED),
        "no cp.async wait": without("ptx::barrier_wait(barrier, phase);", "chain, sm_80", IN_FLIGHT, before=FENCE),
        "no proxy fence after cp.async": without(FENCE, "chain, cp.async", UNFENCED_WRITE, before="// to wgmma"),
        "no wait to take cp.async over": without(
            "wait(barrier, phase);", "ring, cp.async", RACE, before="} static constexpr int groups = 1;"
        ),
        "no cp.async commit": without("ptx::copy_async_commit();", "multistage", IN_FLIGHT),
        "no wait for a group of cp.async": without("ptx::copy_async_wait<Pending>();", "multistage", IN_FLIGHT),
        "no proxy fence after a plain copy": without(FENCE, "chain, plain copy", UNFENCED_WRITE, before="Team::sync"),
        "no sync after a plain copy": without("Team::sync();", "chain, plain copy", RACE),
        "no proxy fence before a plain copy is handed over": without(
            FENCE, "ring, plain copy", UNFENCED_WRITE, before="ptx::barrier_arrive("
        ),
        "a plain copy is not handed over": without(
            "ptx::barrier_arrive(barrier);", "ring, plain copy", DEADLOCK, after=FENCE
        ),
        "no wait for a slot": without("if (!again) Copy::wait(barrier_, phase);", "chain", IN_FLIGHT),
        "a shifted global read": Mutant(
            "o < outer_left", "o <= outer_left", "chain, sm_80", r"read.*global.*bounds, at pipeline/copy.cuh:\d+"
        ),
    },
    "pipeline/gather.cuh": {
        "a gather waits as TMA does": Mutant(
            "struct Gather : CpAsync<16>", "struct Gather : CopyDefaults", "gemm, gather", UNFENCED_WRITE
        ),
    },
    "pipeline/counter.cuh": {
        "a word of leftovers is not opened": Mutant(
            "ptx::atomic_compare_exchange(word_, found, tag);", ";", "gemm, split-K", WRONG
        ),
        "a word in use is opened again": without("&& (found & ~mask) != tag", "gemm, split-K", WRONG),
        "any count will do": without("if (!ptx::shuffle(all, 0)) return false;", "gemm, stream-K", WRONG),
        "lanes do not learn that all have come": Mutant("!ptx::shuffle(all, 0)", "!all", "gemm, stream-K", "diverged"),
        "an arrival is not counted": Mutant("atomic_add(word_, 1)", "atomic_add(word_, 0)", "gemm, split-K", WRONG),
        "a finished count is not closed": Mutant(
            "tag | count, 0)", "tag | count, tag | count)", "gemm, counters used again", WRONG
        ),
        "a maximum is overwritten": Mutant("ptx::atomic_max(", "ptx::atomic_exchange(", "gemm, absmax", WRONG),
        "the last to come does not close": without("if (lane() == 0) close();", "gemm, counters used again", WRONG),
    },
    "tile/shared.cuh": {
        "a shifted shared index": Mutant("(lane() & 7)", "((lane() + 1) & 7)", "chain, sm_80", WRONG),
        "a shared index past the end": Mutant(
            "registers, address_ +",
            "registers, 65536 + address_ +",
            "chain, sm_80",
            r"shared.*out of bounds, at tile/shared.cuh:\d+",
        ),
    },
    "mma/multiply.cuh": {
        "no wgmma fence before registers": without(
            "ptx::wgmma_fence();", "chain", "no wgmma fence", after="ptx::Wgmma<Cols, A, B>;"
        ),
        "no wgmma fence before tiles": without(
            "ptx::wgmma_fence();", "gemm", "no wgmma fence", after="typename B::Element>;"
        ),
        "no wgmma commit": without("ptx::wgmma_commit();", "chain", UNSETTLED),
        "no wgmma wait": without("ptx::wgmma_wait<Pending>();", "chain", UNSETTLED),
        "a descriptor with another swizzle": Mutant("swizzle << 62", "(swizzle % 3 + 1) << 62", "chain", WRONG),
    },
    "mma/fold.cuh": {
        "no wait for a promoted part": too_short("wait<0>(part);", "gemm, fp8", before="acc.add(part"),
        "no wait for a scaled part": too_short("wait<0>(part);", "gemm, scaled term", before="acc.add(scaled"),
    },
    "mma/tf32.cuh": {
        "no commit of the residuals": without("Wgmma::commit();", "gemm, fp32", UNSETTLED, before="meanwhile"),
        "no wait for the residuals": too_short("wait<0>(part);", "gemm, fp32", before="float* const sums"),
        "no commit of the leading parts": without("Wgmma::commit();", "gemm, fp32", UNSETTLED, before="Wgmma::wait"),
        "no wait for the leading parts": too_short("wait<0>(part);", "gemm, fp32", before="acc.add"),
    },
    "epilogue/store.cuh": {
        "no wait for the last store": Mutant("ptx::tma_store_wait<0>()", "", "chain", "TMA store has not been waited"),
        "no wait to reuse a box": Mutant("ptx::tma_store_wait<Plan::stages - 1>()", "", "chain", STILL_READ),
        "one store too many is pending": Mutant("<Plan::stages - 1>()", "<Plan::stages>()", "chain", STILL_READ),
        "no sync after that wait": without("Warp::sync();", "gemm, TMA store", STILL_READ, after="- 1>();"),
        "no proxy fence before a store": without(FENCE, "chain", UNFENCED_WRITE),
        "no sync before a store": without("Warp::sync();", "gemm, TMA store", RACE, after=FENCE),
        "no commit of a store": without("ptx::tma_store_commit();", "chain", STILL_READ),
        "no sync before a row store refills its box": without(
            "Warp::sync();", "gemm, row store", UNORDERED, before="// the box before"
        ),
        "no sync before a row store reads its box": without(
            "Warp::sync();", "gemm, row store", RACE, before="const int rows_left"
        ),
        "a shifted global write": Mutant(
            "row < patch.rows", "row <= patch.rows", "chain, sm_80", r"write.*global.*bounds, at epilogue/store.cuh:\d+"
        ),
    },
    "epilogue/table.cuh": {
        "no sync after a table is written": without("Team::sync();", "chain, biases", RACE),
    },
    "epilogue/reductions.cuh": {
        "the maximum is not opened": without(
            "largest_.finish_opening(largest_.start_opening());", "gemm, absmax", WRONG
        ),
        "the arrivals are not opened": without(
            "arrivals_.finish_opening(arrivals_.start_opening());", "gemm, absmax", WRONG
        ),
        "no wait for the last warp": Mutant("ptx::block_count() * Plan::warps) &&", "1) &&", "gemm, absmax", WRONG),
    },
    "gemm/specialized.cuh": {
        "no proxy fence after barriers are made": without(FENCE, "gemm", UNFENCED_BARRIER),
        "no sync after barriers are made": without("sync_cluster<Plan::cluster>();", "gemm", NO_BARRIER),
        "only the block meets": Mutant("sync_cluster<Plan::cluster>", "sync_cluster<1>", "gemm, cluster", NO_BARRIER),
        "the other block's releases are not counted": Mutant(
            "arrivals = Plan::cluster", "arrivals = 1", "gemm, cluster", OUT_OF_STEP
        ),
        "one lane speaks for all that read scales": Mutant(
            "if constexpr (Plan::lanes_read) ptx::barrier_arrive(",
            "for (int each = 0; Plan::lanes_read && lane() == 0 && each < 32; ++each) ptx::barrier_arrive(",
            "gemm, block scales",
            UNORDERED,
        ),
        "no arrival for the thread that uses TMA": without("+ all_load", "gemm, gather", OUT_OF_STEP),
        "no bytes expected": Mutant("Plan::Left::bytes + Plan::Right::bytes - left_out", "0", "gemm", IN_FLIGHT),
        "a block leaves before its cluster": without("Plan::cluster > 1 ||", "gemm, cluster", LEFT),
        "producers leave before their copies": without("|| all_load", "gemm, gather", ABANDONED),
        "no wait for a turn": without(
            "Stages::await_turn(number & 1, (number - 1) >> 1 & 1);", "gemm, ping-pong", OUT_OF_STEP
        ),
        "a turn's stale phase": Mutant("(number - 1) >> 1 & 1", "0", "gemm, ping-pong", OUT_OF_STEP),
        "no turn is passed": Mutant("Stages::pass_turn_to(other_team_);", ";", "gemm, ping-pong", DEADLOCK),
        "no proxy fence after a gather": Mutant("(gathered_bytes > 0)", "false", "gemm, gather", UNFENCED_WRITE),
        "no release": Mutant("Stages::release(Stages::ticket(oldest_));", ";", "gemm", DEADLOCK),
        "a warpgroup that sits out does not wait": Mutant(
            "acquire(), Warp", "next_.advance(), Warp", "gemm, groups", OUT_OF_STEP
        ),
        "a warpgroup that sits out does not release": Mutant(
            "Warp::sync(), release();", "Warp::sync(), oldest_.advance();", "gemm, groups", DEADLOCK
        ),
        "scales are handed over before they land": Mutant(
            "copy_async_arrive(barrier)", "barrier_arrive(barrier)", "gemm, block scales", IN_FLIGHT
        ),
        "a gather is handed over before it lands": Mutant(
            "copy_async_arrive(barrier)", "barrier_arrive(barrier)", "gemm, gather", IN_FLIGHT
        ),
    },
    "gemm/multistage.cuh": {
        "no proxy fence after barriers are made": without(FENCE, "multistage, sm_120", UNFENCED_BARRIER, after="}"),
        "no sync before a unit": without(
            "Team::sync();", "multistage, sm_120", NO_BARRIER, before="// the barriers exist"
        ),
        "no sync before a stage": without("Team::sync();", "multistage", RACE, before="// everyone's part"),
        "one stage too many is pending": Mutant("(ahead - 1) * groups", "ahead * groups", "multistage", IN_FLIGHT),
        "no proxy fence before wgmma": without("by_wgmma ||", "multistage", UNFENCED_WRITE),
        "no proxy fence before a refill": without("|| tma_follows_ldmatrix", "multistage, sm_120", UNFENCED_READ),
        "no empty groups past the end of K": Mutant(
            "(Factors::Copy::close_stage(), ...);",
            "if (unloaded_ > 0) (Factors::Copy::close_stage(), ...);",
            "multistage",
            IN_FLIGHT,
        ),
    },
    "gemm/mainloop.cuh": {
        "no commit": without("Wgmma::commit();", "gemm", STILL_READ),
        "no wait before a release": Mutant("Wgmma::wait<in_flight>();", ";", "gemm", STILL_READ),
        "no wait before a refill": Mutant("wait<in_flight>", "wait<1>", "multistage", STILL_READ),
        "a release one stage early": without("if (block >= in_flight)", "gemm", STILL_READ),
        "no release": without("if (block >= in_flight) pipeline.release();", "gemm", DEADLOCK),
        "no turn is passed": without("if (ends) pipeline.end();", "gemm, ping-pong", DEADLOCK),
        "no wait for the last stage": too_short("wait<0>(acc)", "gemm"),
        "no release of the last stage": without("if constexpr (in_flight) pipeline.release();", "gemm", DEADLOCK),
    },
    "gemm/converting.cuh": {
        "no proxy fence after a stage is converted": without(FENCE, "gemm, fp32", UNFENCED_WRITE),
        "no sync after a stage is split": without("if (strip == 0) Converted<Plan>::Team::sync();", "gemm, fp32", RACE),
        "no sync after a stage is turned": without(
            "Converted<Plan>::Team::sync();", "gemm, tf32", RACE, before="Wgmma::multiply"
        ),
        "no commit": without("Wgmma::commit();", "gemm, tf32", UNSETTLED),
        "no wait before a release": too_short("wait<0>(acc)", "gemm, tf32"),
        "no release": without("pipeline.release();", "gemm, fp32", DEADLOCK),
        "no turn is passed": without("if (ends) pipeline.end();", "gemm, fp32, ping-pong", DEADLOCK),
    },
    "gemm/block_scales.cuh": {
        "no fence after a scale is widened": without("ptx::fence_block();", "gemm, e8m0 scales", UNORDERED),
        "no wait for a part": too_short("wait<0>(part)", "gemm, block scales"),
    },
    "gemm/input_sums.cuh": {
        "no proxy fence after an input is summed": without(FENCE, "gemm, input sums", UNFENCED_READ),
    },
    "gemm/grouped.cuh": {
        "no wait for earlier kernels": without(EARLIER, "gemm, groups", TOO_EARLY),
        "no sync before the ends are read": without(SYNC, "gemm, groups", RACE, before="if (warp_index() == 0)"),
        "no sync before the tiles are read": without(SYNC, "gemm, groups", RACE, after="count); }); }"),
    },
    "gemm/tiles.cuh": {
        "an idle group passes no turn": Mutant("return pipeline_.end();", "return;", "groups' gradients", DEADLOCK),
    },
    "gemm/partial_sums.cuh": {
        "a counter that is never opened": without("arrivals.finish_opening(found);", "gemm, stream-K", WRONG),
        "the end of K takes the others for done": without(
            "&& arrivals.has_counted(unit.parts - 1)", "gemm, stream-K", WRONG
        ),
        "the end of K expects one part too few": Mutant(
            "has_counted(unit.parts - 1)", "has_counted(unit.parts - 2)", "gemm, stream-K", WRONG
        ),
        "no wait for the last part": Mutant("last_of(unit.parts)", "last_of(unit.parts - 1)", "gemm, stream-K", WRONG),
    },
    "gemm/stream_k.cuh": {
        "one counter for all tiles": Mutant("first_slot = 2 * first", "first_slot = 0", "gemm, stream-K", WRONG),
    },
    "gemm/split_k.cuh": {
        "tiles share their slots": Mutant("first_slot = tile * Parts", "first_slot = tile", "gemm, split-K", WRONG),
    },
    "chain/kernel.cuh": {
        "no proxy fence after barriers are made": without(FENCE, "chain", UNFENCED_BARRIER, before="// TMA must"),
        "no sync after barriers are made": without("sync_cluster<Plan::cluster>();", "chain, sm_80", NO_BARRIER),
        "only the block meets": Mutant("sync_cluster<Plan::cluster>", "sync_cluster<1>", "ring, cluster", NO_BARRIER),
        "a block leaves before its cluster": without("ring.drain();", "ring, cluster", LEFT),
        "no proxy fence between batches": Mutant(f"{FENCE} // TMA could", "; //", "chain, sm_120", UNFENCED_READ),
        "no sync between batches": without("Block<32 * Plan::warps>::sync();", "chain", OUT_OF_STEP),
    },
    "chain/layer.cuh": {
        "no commit": Mutant("Mma::commit();", ";", "chain", UNSETTLED),
        "no turn is passed": without("walk.ring.pass_turn();", "ring, turns", DEADLOCK),
        "no wait for a slice": too_short("wait<0>(products.acc(buffer)", "chain"),
        "no wait for an overlapped slice": too_short("wait<1>(products.acc(buffer)", "chain, overlap"),
        "a slot that is never freed": without("walk.ring.release();", "ring", DEADLOCK),
    },
    "chain/products.cuh": {
        "no commit of a promoted part": without("Mma::commit();", "chain, fp8", UNSETTLED, after="false);"),
        "no commit of a deep block": Mutant(
            "Plan::Mma::commit(); Plan::Mma::template", "; Plan::Mma::template", "chain, deep", UNSETTLED
        ),
        "no wait for a deep block": too_short("wait<0>(total)", "ring, deep"),
        "no commit of a running product": Mutant("Plan::Mma::commit(); }", "; }", "chain, parked", UNSETTLED),
    },
    "chain/weight_ring.cuh": {
        "no bytes expected in a cluster": Mutant("(barrier, Tile::bytes)", "(barrier, 0)", "ring, cluster", IN_FLIGHT),
        "a block is not handed over": without("Reader::hand_over(barrier);", "ring, cp.async", DEADLOCK),
        "producers leave before their copies": Mutant("Stages::drain(next_);", ";", "ring, cp.async", ABANDONED),
        "no commit": without("Plan::Mma::commit();", "ring", UNSETTLED),
        "a slot freed while it is multiplied": without("Plan::Mma::template wait<1>();", "ring, overlap", STILL_READ),
        "the slot before is not freed": without("release();", "ring", DEADLOCK, before="held_ = Stages"),
        "a slot is freed at once under wgmma": without("if constexpr (by_lane)", "ring", STILL_READ),
        "no proxy fence before a slot is freed": Mutant(FENCE, ";", "ring, sm_120", UNFENCED_READ),
        "no release": Mutant("Stages::release(held_);", ";", "ring", DEADLOCK),
        "a slot is freed twice": without("held_ = 0;", "ring", OUT_OF_STEP, after="Stages::release(held_);"),
        "a turn is passed to oneself": Mutant(
            "group_ + 1 == Plan::warpgroups ? 0 : group_ + 1", "group_", "ring, turns", DEADLOCK
        ),
    },
    "chain/weights.cuh": {
        "no wait before a weight is split": Mutant("(phase_).address", "(phase_, true).address", "chain, fp32", RACE),
        "no proxy fence after a weight is split": without(FENCE, "chain, fp32", UNFENCED_WRITE),
        "no sync after a weight is split": without("Team::sync();", "chain, fp32", RACE),
        "idle warps leave before their copies": without("slot_.wait(phase_);", "chain, idle warps", ABANDONED),
        "no wait for a weight": Mutant("n > 0 || k > 0", "true", "chain", IN_FLIGHT),
        "a weight's stale phase": Mutant("walk.run & 1", "0", "chain", IN_FLIGHT),
    },
    "chain/inputs.cuh": {
        "no wait for rows": Mutant("wait(next_.phase)", "wait(next_.phase, true)", "chain", IN_FLIGHT),
        "no proxy fence before rows are refilled": Mutant(
            f"{FENCE} Team::sync", "; Team::sync", "chain, sm_120", UNFENCED_READ
        ),
        "no sync before parked rows are refilled": without("Team::sync();", "chain, parked input", OUT_OF_STEP),
        "no proxy fence after rows are taken": without(FENCE, "ring", UNFENCED_READ, before="refill(walk);"),
        "deep rows are not vacated": without(
            "this->template vacate<Chain>();", "chain, deep, sm_120", UNFENCED_READ, before="fill_next"
        ),
        "no sync before a value is parked": without("if (patch.col == 0) Warpgroup::sync();", "chain, parked", RACE),
        "no proxy fence after a value is parked": without(FENCE, "chain, parked", UNFENCED_WRITE, before="Warpgroup"),
        "no sync after a value is parked": without("Warpgroup::sync();", "chain, parked", RACE, after=FENCE),
    },
    "chain/unaligned.cuh": {
        "no sync after the shifts are stored": without("Team::sync();", "chain, cover", UNORDERED),
        "a barrier count too low": Mutant("(barrier, Team::size)", "(barrier, Team::size - 1)", "chain, cover", RACE),
        "an arrival that does not wait for its copy": Mutant(
            "copy_async_arrive(barrier)", "barrier_arrive(barrier)", "chain, cover", IN_FLIGHT
        ),
        "a copy beyond the matrix": Mutant(
            "source < first_ || source + 16 > end",
            "false",
            "chain, cover",
            r"read.*global.*out of bounds, at chain/unaligned.cuh:\d+",
        ),
    },
    "backward/kernel.cuh": {
        "no meeting before a product": without(
            "if constexpr (Plan::meets_first) walk.meet();", "backward, from tiles", UNFENCED_WRITE
        ),
        "no commit of the products": without(
            "if constexpr (sizeof...(acc) > 0) Wgmma::commit();", "backward", UNSETTLED
        ),
        "no wait for the tile before": Mutant("Wgmma::wait<(sizeof...(acc) > 0)>();", ";", "backward", STILL_READ),
        "no meeting before an outer sum": without(
            "if constexpr (!Plan::meets_first) walk.meet();", "backward", UNFENCED_WRITE
        ),
        "no commit of the outer sums": without(
            "if constexpr (Plan::has_outer_sums) Wgmma::commit();", "backward", UNSETTLED
        ),
        "no wait for the products": Mutant("? 1 : 0>(acc...)", "? 2 : 1>(acc...)", "backward", UNSETTLED),
        "no meeting before the last sums": without(
            "walk.meet();", "backward, weights only", RACE, after="outer_sums) {"
        ),
        "no commit of the last sums": without(
            "Wgmma::commit();", "backward, weights only", UNSETTLED, after="outer_sums();"
        ),
        "no proxy fence after barriers are made": without(FENCE, "backward", UNFENCED_BARRIER),
        "no sync after barriers are made": without("sync_cluster<1>();", "backward", NO_BARRIER),
        "no wait for earlier kernels": without(EARLIER, "backward", TOO_EARLY),
    },
    "backward/tiles.cuh": {
        "no proxy fence at a meeting": without(FENCE, "backward", "proxy fence"),
        "no sync at a meeting": without("ptx::sync_threads(barrier, Warpgroup::size);", "backward", RACE),
        "no wait for a weight": without("slot_.wait(0);", "backward", IN_FLIGHT),
        "no wait for rows": Mutant("wait(next_.phase)", "wait(next_.phase, true)", "backward", IN_FLIGHT),
        "no commit of a tile's store": without("ptx::tma_store_commit();", "backward, stored tile", STILL_READ),
        "no wait for a tile's store": Mutant("ptx::tma_store_wait<0>();", ";", "backward, stored tile", STILL_READ),
    },
    "backward/sums.cuh": {
        "no wait for the last sums": without("Wgmma::wait<0>(sums);", "backward", "a wgmma has not been waited for"),
    },
    "route/kernel.cuh": {
        "no sync after the cursors are cleared": without("Warp::sync();", "route", RACE, before=EARLIER),
        "no wait for earlier kernels": without(EARLIER, "route", TOO_EARLY),
        "no sync after the ids are counted": without(SYNC, "route", RACE, after="int) {});"),
        "no sync before the scan": without(SYNC, "route", RACE, before="if (warp_ == 0)"),
        "no sync after the scan": without(SYNC, "route", WRONG, before="walk([&]"),
        "no sync before a cursor moves": without("Warp::sync();", "route", WRONG, before="if (own[j] >= 0 &&"),
        "no sync after a cursor moves": without("Warp::sync();", "route", RACE, before="if (own[j] >= 0) visit"),
    },
    "rows/kernel.cuh": {
        "no sync before the warps' results": without(SYNC, "rows", WRONG, before="// the results before"),
        "no sync after the warps' results": without(SYNC, "rows", RACE, before="const auto word_at"),
        "no commit of a kept row": without("ptx::copy_async_commit();", "rows, kept", IN_FLIGHT),
        "no wait for a kept row": without("ptx::copy_async_wait<0>();", "rows, kept", IN_FLIGHT),
        "no wait for earlier kernels": without(EARLIER, "rows", TOO_EARLY),
    },
    "sums/kernel.cuh": {
        "a reduction does not wait for earlier kernels": without(
            EARLIER, "sums of rows", TOO_EARLY, after="+ w) + lane()); };"
        ),
        "no sync before the warps' states are read": without(SYNC, "sums of rows", WRONG, before="if (warp == 0 &&"),
        "no sync after the warps' states are read": without(SYNC, "sums of rows", WRONG, after="state.result()); }"),
        "parts do not wait for earlier kernels": without(
            EARLIER, "sums of parts", TOO_EARLY, after="of_warp + lane()); };"
        ),
        "no sync before the warps' totals": without(SYNC, "sums of parts", WRONG, before="// the turn before"),
        "no sync after the warps' totals": without(SYNC, "sums of parts", RACE, before="if (warp > 0)"),
    },
}
