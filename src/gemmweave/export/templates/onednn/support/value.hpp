// Values that record steps.
//
// A primitive stays pending while it can take what follows as post-ops. In relu(matmul(x, w) + b), the sum and the
// ReLU each give a new Value whose pending matmul has one more post-op. Only when something needs the elements, through
// `view`, does that become a step, so all three run as one primitive.
#pragma once

#include <memory>
#include <optional>

#include "steps.hpp"

namespace {
namespace onednn {

using dnnl::algorithm;

struct PostOp {
  algorithm kind;
  float alpha;
  std::optional<View> operand;
};

// A primitive that gives packed fp32.
struct Pending {
  std::function<dnnl::primitive_desc(const dnnl::memory::desc& result, const dnnl::primitive_attr&)> describe;
  std::vector<std::pair<int, View>> inputs;
  std::vector<PostOp> post_ops = {};

  dnnl::primitive_desc description(Dims dims) const {
    dnnl::post_ops all;
    for (const auto& [kind, alpha, operand] : post_ops) {
      operand ? all.append_binary(kind, operand->layout()) : all.append_eltwise(kind, alpha, 0);
    }
    dnnl::primitive_attr attributes;
    attributes.set_post_ops(all);
    attributes.set_fpmath_mode(dnnl::fpmath_mode::strict);  // the process's default may allow bf16 in place of fp32
    attributes.set_scratchpad_mode(dnnl::scratchpad_mode::user);
    return describe(View{-1, -1, Type::fp32, dims, {dims.rows * dims.cols, dims.cols, 1}}.layout(), attributes);
  }

  // oneDNN's reference code takes nearly anything, and is a hundred times slower.
  bool is_fast(Dims dims) const try {
    return !std::strstr(description(dims).impl_info_str(), "ref");
  } catch (const dnnl::error&) {
    return false;
  }
};

class Value {
 public:
  Value(float constant) : state_(new State{nullptr, {1, 1, 1}, constant}) {}
  Value(Steps& steps, View view) : state_(new State{&steps, view.dims, 0, view}) {}
  Value(Steps& steps, Dims dims, Pending pending) : state_(new State{&steps, dims, 0, {}, {}, std::move(pending)}) {}

  Steps* steps() const { return state_->steps; }
  Dims dims() const { return state_->dims; }
  bool is_pending() const { return state_->pending.has_value(); }

  // Where the value lies, in whatever type it has. This records the step that computes it, if none has yet.
  View view(Steps& steps) const {
    State& state = *state_;
    if (state.view) return *state.view;
    state.view = steps.allocate(Type::fp32, state.dims);
    if (state.pending) {
      auto arguments = state.pending->inputs;
      for (size_t i = 0; i < state.pending->post_ops.size(); ++i) {
        const std::optional<View>& operand = state.pending->post_ops[i].operand;
        if (operand) arguments.emplace_back(DNNL_ARG_ATTR_MULTIPLE_POST_OP(int(i)) | DNNL_ARG_SRC_1, *operand);
      }
      arguments.emplace_back(DNNL_ARG_DST, *state.view);
      steps.add_primitive(state.pending->description(state.dims), arguments);
      state.pending.reset();
    } else {
      steps.add_loop(*state.view, [constant = state.constant] { return constant; });
    }
    return *state.view;
  }

  // Where the value lies as packed fp32, which every device has.
  View wide(Steps& steps) const {
    const View own = view(steps);
    if (own.type == Type::fp32 && own.buffer >= 0) return own;
    if (!state_->wide) steps.add_loop(state_->wide.emplace(steps.allocate(Type::fp32, own.dims)), Same(), own);
    return *state_->wide;
  }

  // This value's primitive with one more post-op, if oneDNN has a fast one.
  std::optional<Value> followed_by(PostOp op) const {
    if (!is_pending()) return {};
    Pending longer = *state_->pending;
    longer.post_ops.push_back(op);
    return longer.is_fast(dims()) ? std::optional<Value>({*steps(), dims(), longer}) : std::nullopt;
  }

  struct Same {
    float operator()(float x) const { return x; }
  };

 private:
  struct State {
    Steps* steps;
    Dims dims;
    float constant;
    std::optional<View> view = {}, wide = {};
    std::optional<Pending> pending = {};
  };

  std::shared_ptr<State> state_;
};

// At least one operand of every operation is no constant.
template <class... Values>
Steps& steps_of(const Values&... operands) {
  Steps* found = nullptr;
  ((found = found ? found : operands.steps()), ...);
  return *found;
}

template <class... Values>
Dims broadcast(const Values&... operands) {
  const auto size = [](auto... sizes) { return ((sizes == 0) || ...) ? 0 : std::max({sizes...}); };
  return {size(operands.dims().batches...), size(operands.dims().rows...), size(operands.dims().cols...)};
}

template <class Function, class... Values>
Value looped(Steps& steps, Type type, Dims dims, Function function, const Values&... operands) {
  const std::tuple views = {operands.view(steps)...};
  const View result = steps.allocate(type, dims);
  std::apply([&](auto... from) { steps.add_loop(result, function, from...); }, views);
  return {steps, result};
}

// An elementwise operation that oneDNN lacks.
template <class Function, class... Values>
Value map(Function function, const Values&... operands) {
  return looped(steps_of(operands...), Type::fp32, broadcast(operands...), function, operands...);
}

// A value of `cols` columns. `function(read, col)` gives each element, and `read` takes any column of x's same row.
template <class Function>
Value gathered(const Value& x, int64_t cols, Function function) {
  Steps& steps = *x.steps();
  const View from = x.view(steps), to = steps.allocate(Type::fp32, {from.dims.batches, from.dims.rows, cols});
  steps.add_gather(to, function, from);
  return {steps, to};
}

inline Value expanded(Steps& steps, const Value& x, Dims dims) {
  return x.dims() == dims ? x : looped(steps, Type::fp32, dims, Value::Same(), x);
}

// Computes a value now. A pending one that is used twice would otherwise be computed twice.
inline Value kept(const Value& x) { return x.view(*x.steps()), x; }

inline Value rounded(const Value& x, Type type) { return looped(*x.steps(), type, x.dims(), Value::Same(), x); }

// Rounds to nearest, and ties to even. oneDNN's own TF32 mode only allows a device to round, and most do not.
inline Value as_tf32(const Value& x) {
  const auto nearest = [](float each) {
    const uint32_t bits = same_bits<uint32_t>(each);
    return each != each ? each : same_bits<float>((bits + 0xFFF + (bits >> 13 & 1)) & 0xFFFFE000u);
  };
  return map(nearest, x);
}

inline Value eltwise(const Value& x, algorithm kind, float alpha = 0) {
  if (x.dims().count() == 0) return x;
  // oneDNN's ReLU turns NaN into 0. Its ELU with an alpha of 0 does not, and 1 x + 0 then turns that one's -0 into +0.
  if (kind == algorithm::eltwise_relu) return eltwise(eltwise(x, algorithm::eltwise_elu), algorithm::eltwise_linear, 1);
  if (const auto fused = x.followed_by({kind, alpha, {}})) return *fused;
  Steps& steps = *x.steps();
  const View source = x.wide(steps);
  const auto describe = [=, engine = steps.engine()](const auto& result, const auto& attributes) {
    const auto inference = dnnl::prop_kind::forward_inference;
    return dnnl::eltwise_forward::primitive_desc(engine, inference, kind, source.layout(), result, alpha, 0,
                                                 attributes);
  };
  return {steps, x.dims(), {describe, {{DNNL_ARG_SRC, source}}}};
}

// An activation that is x times a gate, such as GELU. oneDNN's loses digits where the gate is nearly shut, and may give
// NaN for an infinity or the wrong zero. `exact` computes those few elements instead.
template <class Exact>
Value gated(const Value& x, Exact exact, algorithm kind, float alpha = 0) {
  const auto mended = [=](float each, float fast) {
    return std::isfinite(fast) && std::fabs(fast) > std::fabs(each) / 64 ? fast : exact(each);
  };
  return map(mended, x, eltwise(kept(x), kind, alpha));
}

inline Value binary(const Value& a, const Value& b, algorithm kind) {
  Steps& steps = steps_of(a, b);
  const Dims dims = broadcast(a, b);
  if (dims.count() == 0) return {steps, steps.allocate(Type::fp32, dims)};
  // Only the second operand can broadcast, and only the first can take the other as a post-op.
  const auto rank = [&](const Value& x) { return x.dims() == dims ? 1 + x.is_pending() : 0; };
  if ((kind == algorithm::binary_add || kind == algorithm::binary_mul) && rank(b) > rank(a)) return binary(b, a, kind);

  const View second = b.wide(steps);
  const Value whole = expanded(steps, a, dims);
  if (const auto fused = whole.followed_by({kind, 0, second})) return *fused;
  const View first = whole.wide(steps);
  const auto describe = [=, engine = steps.engine()](const auto& result, const auto& attributes) {
    return dnnl::binary::primitive_desc(engine, kind, first.layout(), second.layout(), result, attributes);
  };
  return {steps, dims, {describe, {{DNNL_ARG_SRC_0, first}, {DNNL_ARG_SRC_1, second}}}};
}

// x times the transpose of w. Types that the device lacks are widened, which changes no value.
inline Value matmul(const Value& x, const Value& w) {
  Steps& steps = steps_of(x, w);
  const Dims dims = {broadcast(x, w).batches, x.dims().rows, w.dims().rows};
  if (dims.count() == 0 || x.dims().cols == 0) return expanded(steps, 0.0f, dims);
  const auto product = [&](View left, View right) -> Pending {
    const auto describe = [=, engine = steps.engine()](const auto& result, const auto& attributes) {
      return dnnl::matmul::primitive_desc(engine, left.layout(), right.layout(), result, attributes);
    };
    return {describe, {{DNNL_ARG_SRC, left}, {DNNL_ARG_WEIGHTS, right}}};
  };
  const View left = x.view(steps), right = w.view(steps).transposed();
  if (left.type == right.type && size_of(left.type) >= 2 && left.is_plain() && right.is_plain()) {
    if (const Pending direct = product(left, right); direct.is_fast(dims)) return {steps, dims, direct};
  }
  const View wide = x.wide(steps);
  return {steps, dims, product(wide, w.wide(steps).transposed())};
}

}  // namespace onednn
}  // namespace
