#include "support/attention.hpp"

#include <algorithm>
#include <cmath>
#include <random>
#include <sstream>

namespace support {
namespace {

Array integers(const std::vector<int>& values) {
  if (values.empty()) return {};
  Array array(TW_INT32, {static_cast<std::int64_t>(values.size())});
  array.generate([&](const Index& i) { return values[i[3]]; });
  return array;
}

void fill_row(Array& array, int b, int row, int heads, int columns, double value) {
  for (int h = 0; h < heads; ++h) {
    for (int c = 0; c < columns; ++c) array.set({b, row, h, c}, value);
  }
}

}  // namespace

std::string Case::describe() const {
  std::ostringstream text;
  const auto value = [&](const char* name, auto given) {
    if constexpr (std::is_arithmetic_v<decltype(given)>) {
      if (given != 0) text << ' ' << name << '=' << given;
    } else if (given) {
      text << ' ' << name << '=' << *given;
    }
  };
  const auto list = [&](const char* name, const auto& values) {
    for (std::size_t i = 0; i < values.size(); ++i) {
      (i == 0 ? text << ' ' << name << '=' : text << ',') << static_cast<int>(values[i]);
    }
  };
  text << name_of(type) << " B=" << batch << " Sq=" << queries << " Sk=" << keys << " H=" << heads
       << " Hk=" << kv_heads << " D=" << head_size << " Dv=" << value_size;
  value("causal", causal);
  value("left", left);
  value("right", right);
  value("q_offset", q_offset);
  list("q_offsets", q_offsets);
  list("q_lengths", q_lengths);
  list("kv_starts", kv_starts);
  list("kv_lengths", kv_lengths);
  value("scale", scale);
  value("softcap", softcap);
  list("alibi", alibi);
  value("sinks", sinks);
  list("bias", bias);
  value("float_bias", float_bias);
  list("mask", mask);
  value("dropout", dropout);
  value("batch_invariant", batch_invariant);
  value("float_out", float_out);
  if (layouts != decltype(layouts){}) list("layouts", layouts);
  value("score_layout", static_cast<int>(score_layout));
  if (seed != 1) value("seed", seed);
  return text.str();
}

double Case::flops() const {
  return (causal ? 1.0 : 2.0) * batch * heads * queries * keys * (head_size + value_size);
}

int Case::q_length(int b) const {
  return q_lengths.empty() ? queries : std::clamp(q_lengths[b], 0, queries);
}

int Case::kv_length(int b) const {
  return kv_lengths.empty() ? keys : std::clamp(kv_lengths[b], 0, keys);
}

std::int64_t Case::position(int b, int row) const {
  return row + (q_offsets.empty() ? q_offset.value_or(kv_length(b) - q_length(b)) : q_offsets[b]);
}

bool Case::in_reach(int b, int row, int key) const {
  const std::int64_t ahead = key - position(b, row);
  return row < q_length(b) && key < kv_length(b) && (kv_starts.empty() || key >= kv_starts[b]) &&
         !(causal && ahead > 0) && !(right && ahead > *right) && !(left && -ahead > *left);
}

Attention::Attention(Case specification)
    : spec(std::move(specification)),
      q(spec.type, {spec.batch, spec.queries, spec.heads, spec.head_size}, spec.layouts[0]),
      k(spec.type, {spec.batch, spec.keys, spec.kv_heads, spec.head_size}, spec.layouts[1]),
      v(spec.type, {spec.batch, spec.keys, spec.kv_heads, spec.value_size}, spec.layouts[2]),
      out(spec.float_out ? TW_FLOAT32 : spec.type,
          {spec.batch, spec.queries, spec.heads, spec.value_size}, spec.layouts[3]),
      lse(spec.type == TW_FLOAT64 ? TW_FLOAT64 : TW_FLOAT32,
          {spec.batch, spec.heads, spec.queries}),
      lengths_{integers(spec.q_offsets), integers(spec.q_lengths), integers(spec.kv_starts),
               integers(spec.kv_lengths)} {
  std::mt19937_64 random(spec.seed);
  for (Array* operand : {&q, &k, &v}) operand->randomise(random());
  if (std::ranges::count(spec.layouts, Layout::kShared) == 0) fill_unused(std::nan(""));
  if (!spec.alibi.empty()) {
    alibi_slopes = Array(TW_FLOAT32, spec.alibi);
    alibi_slopes.generate(
        [&](const Index&) { return std::exp2(-1.0 - static_cast<double>(random() % 64) / 8); });
  }
  if (spec.sinks) {
    sinks = Array(TW_FLOAT32, {spec.heads});
    sinks.randomise(random(), 3);
  }
  if (!spec.bias.empty()) {
    bias = Array(spec.float_bias ? TW_FLOAT32 : spec.type, spec.bias, spec.score_layout);
    bias.randomise(random());
    bias.for_each([&](const Index& i) {
      if (const auto draw = random() % 32; draw < 2)
        bias.set(i, draw == 0 ? -HUGE_VAL : lowest_of(bias.type()));
    });
  }
  if (!spec.mask.empty()) {
    mask = Array(TW_BOOL, spec.mask, spec.score_layout);
    mask.generate([&](const Index&) { return random() % 4 != 0; });
  }
}

void Attention::fill_unused(double value) {
  for (int b = 0; b < spec.batch; ++b) {
    const int rows = spec.q_length(b);
    for (int row = rows; row < spec.queries; ++row)
      fill_row(q, b, row, spec.heads, spec.head_size, value);
    for (int key = 0; key < spec.keys; ++key) {
      // If any row sees a key, the row whose position is nearest does.
      const auto nearest = static_cast<int>(
          std::clamp<std::int64_t>(key - spec.position(b, 0), 0, std::max(rows - 1, 0)));
      if (spec.in_reach(b, nearest, key)) continue;
      fill_row(k, b, key, spec.kv_heads, spec.head_size, value);
      fill_row(v, b, key, spec.kv_heads, spec.value_size, value);
    }
  }
}

void Attention::upload(const tilewise::Context& context, tilewise::Device device,
                       const std::string& backend) {
  context_ = context;
  operands_ = {q.upload(device), k.upload(device), v.upload(device), out.upload(device)};
  options_ = {.causal = spec.causal,
              .window_left = spec.left,
              .window_right = spec.right,
              .scale = spec.scale,
              .q_offset = spec.q_offset,
              .q_offsets = lengths_[0].upload(device),
              .q_lengths = lengths_[1].upload(device),
              .kv_starts = lengths_[2].upload(device),
              .kv_lengths = lengths_[3].upload(device),
              .softcap = spec.softcap,
              .alibi_slopes = alibi_slopes.upload(device),
              .sinks = sinks.upload(device),
              .bias = bias.upload(device),
              .mask = mask.upload(device),
              .dropout = spec.dropout,
              .seed = spec.seed,
              .batch_invariant = spec.batch_invariant,
              .lse = lse.upload(device),
              .backend = backend};
  plan_ = context.plan(operands_[0], operands_[1], operands_[2], operands_[3], options_);
  workspace_ = Array(TW_BOOL, {static_cast<std::int64_t>(plan_.workspace_bytes)});
  workspace_address_ = workspace_.upload(device).data;
}

void Attention::enqueue(void* stream) const {
  context_.value().attention(operands_[0], operands_[1], operands_[2], operands_[3], options_,
                             {stream, workspace_address_, plan_.workspace_bytes});
}

void Attention::download() {
  for (Array* written : {&out, &lse, &workspace_}) written->download();
}

bool Attention::guards_intact() const {
  return out.only_elements_changed() && lse.only_elements_changed() &&
         workspace_.only_elements_changed();
}

}  // namespace support
