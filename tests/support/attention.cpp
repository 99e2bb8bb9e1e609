#include "support/attention.hpp"

#include <algorithm>
#include <cmath>
#include <limits>
#include <numeric>
#include <random>
#include <sstream>

#include "support/block_mask.hpp"

namespace support {
namespace {

Rows rows_of(const std::vector<int>& starts, int b, int longest) {
  return starts.empty() ? Rows{0, longest} : Rows{starts[b], starts[b + 1] - starts[b]};
}

Shape query_shape(const Case& spec, int size) {
  if (spec.cu_seqlens_q.empty()) return {spec.batch, spec.queries, spec.heads, size};
  return {spec.cu_seqlens_q.back() + spec.spare_rows, spec.heads, size};
}

Shape key_shape(const Case& spec, int size) {
  if (spec.cu_seqlens_k.empty()) return {spec.batch, spec.keys, spec.kv_heads, size};
  return {spec.cu_seqlens_k.back() + spec.spare_rows, spec.kv_heads, size};
}

Shape lse_shape(const Case& spec) {
  if (spec.cu_seqlens_q.empty()) return {spec.batch, spec.heads, spec.queries};
  return {spec.heads, spec.cu_seqlens_q.back() + spec.spare_rows};
}

void fill_row(Array& array, int b, int row, double value) {
  for (int h = 0; h < array.shape()[2]; ++h) array.fill_row({b, row, h}, value);
}

// Visits the elements of a packed tensor whose rows, along `axis`, belong to no sequence.
template <class Visit>
void for_each_spare(const Array& array, const std::vector<int>& starts, int axis, Visit visit) {
  if (!array || starts.empty()) return;
  if (starts.front() == 0 && starts.back() == array.shape().at(axis)) return;
  array.for_each([&](const Index& i) {
    if (i.at(axis) < starts.front() || i.at(axis) >= starts.back()) visit(i);
  });
}

Case in_whole_pages(Case spec) {
  if (spec.page_size == 0 || spec.keys % spec.page_size == 0) return spec;
  const int capacity = (spec.keys / spec.page_size + 1) * spec.page_size;
  if (spec.kv_lengths.empty()) spec.kv_lengths.assign(spec.batch, spec.keys);
  for (Shape* shape : {&spec.bias, &spec.mask}) {
    if (!shape->empty() && shape->back() != 1) shape->back() = capacity;
  }
  spec.keys = capacity;
  return spec;
}

// In a paged cache, the layout is that of the pages.
Array keys_for(const Case& spec, int size, Layout layout) {
  if (spec.page_size != 0 && layout != Layout::kShared) layout = Layout::kDense;
  return {spec.kv_type(), key_shape(spec, size), layout};
}

// With scales, the elements fill the range of e4m3 and the scales bring them back to about 1.
void draw(Array& operand, Array& scales, const Shape& shape, bool any_sign, std::uint64_t seed) {
  constexpr double kSpread = 96;
  operand.randomise(seed, shape.empty() ? 1 : kSpread);
  if (shape.empty()) return;
  std::mt19937_64 random(seed);
  scales = Array(TW_FLOAT32, shape);
  std::uint64_t turn = seed % 3;
  scales.generate([&](const Index&) {
    const double sign = any_sign ? static_cast<double>(turn++ % 3) - 1 : 1;
    return sign * std::exp2(static_cast<double>(random() % 64) / 32 - 1) / kSpread;
  });
}

Array workspace_for(const tilewise::Plan& plan) {
  return {TW_BOOL, {static_cast<std::int64_t>(plan.workspace_bytes)}};
}

}  // namespace

Array integers(const std::vector<int>& values) {
  if (values.empty()) return {};
  Array array(TW_INT32, {static_cast<std::int64_t>(values.size())});
  array.generate([&](const Index& i) { return values[i[3]]; });
  return array;
}

Case Case::packed(const std::vector<int>& query_counts, const std::vector<int>& key_counts) const {
  Case result = *this;
  const auto pack = [&](const std::vector<int>& counts, std::vector<int>& starts, int& longest) {
    if (counts.empty()) return;
    result.batch = static_cast<int>(counts.size());
    longest = std::ranges::max(counts);
    starts = {0};
    std::partial_sum(counts.begin(), counts.end(), std::back_inserter(starts));
  };
  pack(query_counts, result.cu_seqlens_q, result.queries);
  pack(key_counts, result.cu_seqlens_k, result.keys);
  return result;
}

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
    for (std::size_t i = 0; i < std::min<std::size_t>(values.size(), 20); ++i) {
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
  list("block_mask", block_mask);
  if (!block_mask.empty()) value("block_density", block_density);
  list("tree_mask", tree_mask);
  value("top_k", top_k);
  value("top_k_by_head", top_k_by_head);
  value("latent", latent);
  value("dropout", dropout);
  value("batch_invariant", batch_invariant);
  value("float_out", float_out);
  if (layouts != decltype(layouts){}) list("layouts", layouts);
  value("score_layout", static_cast<int>(score_layout));
  if (seed != 1) value("seed", seed);
  list("cu_seqlens_q", cu_seqlens_q);
  list("cu_seqlens_k", cu_seqlens_k);
  value("spare_rows", spare_rows);
  value("page_size", page_size);
  value("shared_pages", shared_pages);
  if (placement != 1) text << " placement=" << placement;
  value("fp8_cache", fp8_cache);
  list("q_scale", q_scale);
  list("k_scale", k_scale);
  list("v_scale", v_scale);
  value("signed_scales", signed_scales);
  value("backward", backward);
  value("d_lse", d_lse);
  value("d_bias", d_bias);
  value("d_sinks", d_sinks);
  value("float_gradients", float_gradients);
  value("deterministic", deterministic);
  value("worst_case_dots", worst_case_dots);
  if (gradient_layouts != decltype(layouts){}) list("gradient_layouts", gradient_layouts);
  return text.str();
}

double Case::flops() const {
  return (causal ? 1.0 : 2.0) * batch * heads * queries * keys * (head_size + value_size);
}

double Case::score_scale() const { return scale ? *scale : 1 / std::sqrt(head_size); }

Rows Case::query_rows(int b) const { return rows_of(cu_seqlens_q, b, queries); }

Rows Case::key_rows(int b) const { return rows_of(cu_seqlens_k, b, keys); }

int Case::q_length(int b) const {
  return std::clamp(q_lengths.empty() ? queries : q_lengths[b], 0, query_rows(b).count);
}

int Case::kv_length(int b) const {
  return std::clamp(kv_lengths.empty() ? keys : kv_lengths[b], 0, key_rows(b).count);
}

std::int64_t Case::position(int b, int row) const {
  return row + (q_offsets.empty() ? q_offset.value_or(kv_length(b) - q_length(b)) : q_offsets[b]);
}

Reach Case::reach(int b, int row) const {
  constexpr std::int64_t kOpen = std::numeric_limits<std::int64_t>::max();
  return {.position = position(b, row),
          .left = left.value_or(kOpen),
          .right = std::min(right.value_or(kOpen), causal ? 0 : kOpen),
          .start = kv_starts.empty() ? 0 : kv_starts[b],
          .end = row < q_length(b) ? kv_length(b) : 0};
}

bool Case::in_use(int b, int key) const {
  // If any row sees a key, the row whose position is nearest does.
  const auto nearest =
      std::clamp<std::int64_t>(key - position(b, 0), 0, std::max(q_length(b) - 1, 0));
  return in_reach(b, static_cast<int>(nearest), key);
}

Attention::Attention(Case specification)
    : spec(in_whole_pages(std::move(specification))),
      q(spec.type, query_shape(spec, spec.head_size), spec.layouts[0]),
      k(keys_for(spec, spec.head_size, spec.layouts[1])),
      v(keys_for(spec, spec.value_size, spec.layouts[2])),
      out(spec.float_out ? TW_FLOAT32 : spec.wide_type(), query_shape(spec, spec.value_size),
          spec.layouts[3]),
      lse(spec.type == TW_FLOAT64 ? TW_FLOAT64 : TW_FLOAT32, lse_shape(spec)),
      lengths_{integers(spec.q_offsets),    integers(spec.q_lengths),
               integers(spec.kv_starts),    integers(spec.kv_lengths),
               integers(spec.cu_seqlens_q), integers(spec.cu_seqlens_k)} {
  std::mt19937_64 random(spec.seed);
  draw(q, q_scale, spec.q_scale, spec.signed_scales, random());
  draw(k, k_scale, spec.k_scale, spec.signed_scales, random());
  draw(v, v_scale, spec.v_scale, spec.signed_scales, random());
  for (Array* dense : {&k, &v}) share_prefix(spec, *dense);
  if (spec.latent) v.generate([&](const Index& i) { return k.get(i); });
  if (spec.top_k) draw_indices(spec.seed + 3);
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
    bias = Array(spec.float_bias ? TW_FLOAT32 : spec.wide_type(), spec.bias, spec.score_layout);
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
  if (!spec.tree_mask.empty()) {
    tree_mask = Array(TW_BOOL, spec.tree_mask, spec.score_layout);
    tree_mask.generate([&](const Index& i) { return i[2] == i[3] || random() % 3 == 0; });
  }
  if (!spec.block_mask.empty()) {
    spec.block_mask[2] = spec.queries;
    block_pattern = random_block_pattern(spec.block_mask, spec.block_density, random());
    poison_dead_keys(block_pattern);
  }
  if (spec.backward) draw_gradients(~spec.seed);
  if (std::ranges::count(spec.layouts, Layout::kShared) == 0 &&
      spec.gradient_layouts[3] != Layout::kShared) {
    fill_unused(std::nan(""));
  }
}

Index Attention::place_in_list(int b, int kv_head, int row, int slot) const {
  row += spec.query_rows(b).first;
  return spec.top_k_by_head ? Index{b, row, kv_head, slot} : Index{0, b, row, slot};
}

// Random keys, so some repeat. One entry in eight is -1, and so are one list in seven and the
// second half of another.
void Attention::draw_indices(std::uint64_t seed) {
  std::mt19937_64 random(seed);
  const int slots = spec.top_k.value_or(0);
  Shape shape = query_shape(spec, slots);
  shape.end()[-2] = spec.kv_heads;
  if (!spec.top_k_by_head) shape.erase(shape.end() - 2);
  indices = Array(TW_INT32, shape, spec.score_layout);
  indices.fill(-1);
  for (int b = 0; b < spec.batch; ++b) {
    for (int row = 0; row < spec.q_length(b) && spec.kv_length(b) > 0; ++row) {
      const int used = row % 7 == 3 ? 0 : slots >> (row % 7 == 5 ? 1 : 0);
      for (int i = 0; i < used * spec.kv_heads; ++i) {
        if (random() % 8 != 0)
          indices.set(place_in_list(b, i / used, row, i % used),
                      static_cast<double>(random() % spec.kv_length(b)));
      }
    }
  }
}

std::vector<int> Attention::listed_keys(int b, int head, int row) const {
  std::vector<int> keys(spec.top_k.value_or(0));
  for (int slot = 0; int& key : keys)
    key = static_cast<int>(
        indices.get(place_in_list(b, head / (spec.heads / spec.kv_heads), row, slot++)));
  return keys;
}

void Attention::redraw_keys() {
  k.randomise(spec.seed + 1);
  v.randomise(spec.seed + 2);
  poison_dead_keys(block_pattern);
}

int Attention::poison_dead_keys(const Array& pattern) {
  const int group = spec.heads / spec.kv_heads;
  int poisoned = 0;
  for (int b = 0; b < spec.batch; ++b) {
    const Rows keys = spec.key_rows(b);
    for (int head = 0; head < spec.kv_heads; ++head) {
      for (int first = 0; first < keys.count; first += kCell) {
        if (!is_dead_key(pattern, b, head * group, group, first)) continue;
        for (int key = first; key < std::min(first + kCell, keys.count); ++key, ++poisoned) {
          for (Array* operand : {&k, &v})
            operand->fill_row({b, keys.first + key, head}, std::nan(""));
        }
      }
    }
  }
  return poisoned;
}

void Attention::draw_gradients(std::uint64_t seed) {
  std::mt19937_64 random(seed);
  const tw_dtype type = spec.float_gradients ? TW_FLOAT32 : spec.type;
  d_q = Array(type, query_shape(spec, spec.head_size), spec.gradient_layouts[0]);
  d_k = Array(type, key_shape(spec, spec.head_size), spec.gradient_layouts[1]);
  d_v = Array(type, key_shape(spec, spec.value_size), spec.gradient_layouts[2]);
  d_out = Array(spec.type, query_shape(spec, spec.value_size), spec.gradient_layouts[3]);
  d_out.randomise(random());
  if (spec.d_lse) {
    d_lse = Array(lse.type(), lse_shape(spec), spec.score_layout);
    d_lse.randomise(random(), 4);
  }
  const Layout layout = spec.score_layout == Layout::kShared ? Layout::kDense : spec.score_layout;
  if (spec.d_bias) d_bias = Array(bias.type(), spec.bias, layout);
  if (spec.d_sinks) d_sinks = Array(TW_FLOAT32, {spec.heads}, layout);
}

void Attention::fill_unused(double value) {
  for (int b = 0; b < spec.batch; ++b) {
    const int rows = spec.q_length(b);
    const Rows queries = spec.query_rows(b);
    for (int row = queries.first + rows; row < queries.first + queries.count; ++row) {
      fill_row(q, b, row, value);
      fill_row(d_out, b, row, value);
      // With a sink, the row's lse is still a function of it.
      for (int h = 0; h < spec.heads && d_lse && !sinks; ++h) d_lse.set({0, b, h, row}, value);
    }
    const Rows keys = spec.key_rows(b);
    for (int key = 0; key < keys.count; ++key) {
      if (spec.in_use(b, key)) continue;
      fill_row(k, b, keys.first + key, value);
      fill_row(v, b, keys.first + key, value);
    }
  }
  const auto fill_spare = [value](Array& array, const std::vector<int>& starts, int axis) {
    for_each_spare(array, starts, axis, [&](const Index& i) { array.set(i, value); });
  };
  for (Array* array : {&q, &d_out}) fill_spare(*array, spec.cu_seqlens_q, 1);
  for (Array* array : {&k, &v}) fill_spare(*array, spec.cu_seqlens_k, 1);
  fill_spare(d_lse, spec.cu_seqlens_q, 3);
}

void Attention::upload(const tilewise::Context& context, tilewise::Device device,
                       const std::string& backend) {
  context_ = context;
  pages = paginate(spec, k, v);
  operands_ = {q.upload(device), (pages.table ? pages.k : k).upload(device),
               (pages.table ? pages.v : v).upload(device), out.upload(device)};
  if (spec.latent) {
    operands_[2] = operands_[1];
    operands_[2].shape[operands_[2].rank - 1] = spec.value_size;
  }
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
              .deterministic = spec.deterministic,
              .batch_invariant = spec.batch_invariant,
              .lse = lse.upload(device),
              .backend = backend,
              .cu_seqlens_q = lengths_[4].upload(device),
              .cu_seqlens_k = lengths_[5].upload(device),
              .max_seqlen_q = lengths_[4] ? spec.queries : 0,
              .max_seqlen_k = lengths_[5] ? spec.keys : 0,
              .page_table = pages.table.upload(device),
              .q_scale = q_scale.upload(device),
              .k_scale = k_scale.upload(device),
              .v_scale = v_scale.upload(device),
              .tree_mask = tree_mask.upload(device),
              .indices = indices.upload(device)};
  if (block_pattern) {
    const Index& shape = block_pattern.shape();
    block_mask = block_mask_buffer(shape, spec.block_capacity);
    const tilewise::BlockMask built{block_mask.upload(device), shape[2], shape[3]};
    context.build_block_mask(built, {.mask = block_pattern.upload(device)});
    block_mask.download();  // Waits for the default stream.
    built.add_to(options_);
  }
  plan_ = context.plan(operands_[0], operands_[1], operands_[2], operands_[3], options_);
  workspace_ = workspace_for(plan_);
  workspace_address_ = workspace_.upload(device).data;
  if (!spec.backward) return;
  gradients_ = {d_out.upload(device),  d_q.upload(device),   d_k.upload(device),
                d_v.upload(device),    d_lse.upload(device), d_bias.upload(device),
                d_sinks.upload(device)};
  backward_plan_ = context.plan_backward(operands_[0], operands_[1], operands_[2], operands_[3],
                                         gradients_, options_);
  backward_workspace_ = workspace_for(backward_plan_);
  backward_workspace_address_ = backward_workspace_.upload(device).data;
}

void Attention::reload(Attention other) {
  spec = std::move(other.spec);
  for (const auto which :
       {&Attention::q, &Attention::k, &Attention::v, &Attention::alibi_slopes, &Attention::sinks,
        &Attention::bias, &Attention::mask, &Attention::tree_mask, &Attention::indices,
        &Attention::q_scale, &Attention::k_scale, &Attention::v_scale, &Attention::out,
        &Attention::lse})
    (this->*which).reload(other.*which);
  for (std::size_t i = 0; i < lengths_.size(); ++i) lengths_.at(i).reload(other.lengths_.at(i));
  const Pages dealt = paginate(spec, k, v);
  for (const auto which : {&Pages::k, &Pages::v, &Pages::table})
    (pages.*which).reload(dealt.*which);
}

void Attention::enqueue(void* stream) const {
  context_.value().attention(operands_[0], operands_[1], operands_[2], operands_[3], options_,
                             {stream, workspace_address_, plan_.workspace_bytes});
}

void Attention::enqueue_backward(void* stream) const {
  context_.value().attention_backward(
      operands_[0], operands_[1], operands_[2], operands_[3], gradients_, options_,
      {stream, backward_workspace_address_, backward_plan_.workspace_bytes});
}

void Attention::download() {
  for (Array* written : {&out, &lse, &workspace_, &backward_workspace_}) written->download();
  download_gradients();
}

void Attention::download_gradients() {
  for (Array* written : {&d_q, &d_k, &d_v, &d_bias, &d_sinks}) written->download();
}

bool Attention::guards_intact() const {
  return std::ranges::all_of(std::array{&out, &lse, &workspace_, &backward_workspace_, &d_q, &d_k,
                                        &d_v, &d_bias, &d_sinks},
                             &Array::only_elements_changed);
}

bool Attention::spare_rows_empty() const {
  bool empty = true;
  const auto check = [&](const Array& array, const std::vector<int>& starts, int axis,
                         double value) {
    for_each_spare(array, starts, axis, [&](const Index& i) { empty &= array.get(i) == value; });
  };
  for (const Array* array : {&out, &d_q}) check(*array, spec.cu_seqlens_q, 1, 0);
  for (const Array* array : {&d_k, &d_v}) check(*array, spec.cu_seqlens_k, 1, 0);
  check(lse, spec.cu_seqlens_q, 3, -HUGE_VAL);
  return empty;
}

}  // namespace support
