/* Tilewise: exact attention in linear memory. The C interface.
 *
 * Every struct that begins with `size` only ever grows at its end, and zero always means "as
 * before". So: zero the struct, set `size` to its sizeof, and fill in what you need.
 *
 * All functions are thread-safe, leave the current device as it was, and never print or abort.
 * After a failure the outputs are untouched and tw_last_error() names the cause.
 * docs/semantics.md gives the mathematics.
 */
#ifndef TILEWISE_TILEWISE_H
#define TILEWISE_TILEWISE_H

/* NOLINTBEGIN(modernize-*,performance-enum-size): this header is C99. */
#include <stddef.h>
#include <stdint.h>

#if defined(__GNUC__)
#define TW_API __attribute__((visibility("default")))
#else
#define TW_API
#endif

/* The version of this header. tw_version() gives that of the library. */
#define TW_VERSION_MAJOR 0
#define TW_VERSION_MINOR 1
#define TW_VERSION_PATCH 0
#define TW_VERSION (TW_VERSION_MAJOR * 10000 + TW_VERSION_MINOR * 100 + TW_VERSION_PATCH)

#ifdef __cplusplus
extern "C" {
#endif

typedef enum tw_status {
  TW_OK = 0,
  TW_INVALID_ARGUMENT = 1,    /* The call is malformed. */
  TW_UNSUPPORTED = 2,         /* The call is valid, but no backend (or the named one) takes it. */
  TW_WORKSPACE_TOO_SMALL = 3, /* Ask the plan function for the size. */
  TW_DEVICE_ERROR = 4,        /* The device is missing, or its driver reported a failure. */
  TW_OUT_OF_MEMORY = 5,
  TW_INTERNAL_ERROR = 6,
  TW_INTERRUPTED = 7 /* By tw_context_options.should_stop. The outputs are partly written. */
} tw_status;

/* The message of the calling thread's latest failure. It lasts until that thread's next one. */
TW_API const char* tw_last_error(void);

/* The library's version, as "major.minor.patch". */
TW_API const char* tw_version(void);

/* The backends in this build, fastest first. NULL past the last. */
TW_API const char* tw_backend_name(int32_t index);

/* ---- Devices and contexts ------------------------------------------------------------------- */

typedef enum tw_device_type { TW_CPU = 0, TW_CUDA = 1, TW_HIP = 2 } tw_device_type;

typedef struct tw_device {
  int32_t type; /* A tw_device_type. */
  int32_t index;
} tw_device;

/* How many devices of a tw_device_type this build can use here. 0 when there is no driver. */
TW_API int32_t tw_device_count(int32_t type);

/* What is set up once for one device. Threads may share a context. */
typedef struct tw_context tw_context;

typedef struct tw_context_options {
  size_t size;
  tw_device device;
  int32_t threads;             /* The most CPU threads a call may use. 0: all of them. */
  int32_t shared_memory_limit; /* The most bytes a GPU thread block may use. 0: the card's. */

  /* Optional. During attention on the CPU, the calling thread calls should_stop(should_stop_data)
   * about ten times a second. If it returns other than 0, the call soon ends with TW_INTERRUPTED.
   */
  int32_t (*should_stop)(void* data);
  void* should_stop_data;
} tw_context_options;

/* NULL options give the CPU. */
TW_API tw_status tw_context_create(const tw_context_options* options, tw_context** context);
TW_API void tw_context_destroy(tw_context* context);

/* Does now what the first calls on `stream` would otherwise do, such as loading the device's
 * kernels. From then on a GPU call only enqueues work: it neither allocates nor synchronises. */
TW_API tw_status tw_context_prepare(tw_context* context, void* stream);

/* For example "NVIDIA H100 80GB HBM3". It lasts as long as the context. */
TW_API const char* tw_context_device_name(const tw_context* context);

/* For a caller with no allocator of its own. Frees *workspace, unless it is NULL, and then points
 * it at `bytes` of the context's device memory, or at NULL for 0 bytes or after a failure. On a
 * GPU, freeing waits for the device, and neither can be captured in a graph. */
TW_API tw_status tw_workspace_resize(const tw_context* context, void** workspace, size_t bytes);

/* ---- Tensors -------------------------------------------------------------------------------- */

typedef enum tw_dtype {
  TW_ABSENT = 0, /* Marks an optional tensor as not given. */
  TW_FLOAT16 = 1,
  TW_BFLOAT16 = 2,
  TW_FLOAT32 = 3,
  TW_FLOAT64 = 4,
  TW_FLOAT8_E4M3 = 5,
  TW_INT32 = 6,
  TW_INT64 = 7,
  TW_BOOL = 8 /* One byte. */
} tw_dtype;

#define TW_MAX_RANK 4

/* A borrowed view. Strides count elements, and may be zero or negative. */
typedef struct tw_tensor {
  void* data;
  tw_device device;
  int32_t dtype; /* A tw_dtype. */
  int32_t rank;
  int64_t shape[TW_MAX_RANK];
  int64_t strides[TW_MAX_RANK];
} tw_tensor;

/* A tensor whose last axis is fastest, with no gaps. */
static inline tw_tensor tw_dense(const void* data, tw_device device, int32_t dtype, int32_t rank,
                                 const int64_t* shape) {
  tw_tensor tensor = {(void*)data, device, dtype, rank, {0}, {0}};
  uint64_t stride = 1;
  int32_t axis =
      rank < TW_MAX_RANK ? rank : TW_MAX_RANK; /* A call reports a rank that is too high. */
  while (axis-- > 0) {
    tensor.shape[axis] = shape[axis];
    tensor.strides[axis] = (int64_t)stride;
    stride *= (uint64_t)shape[axis];
  }
  return tensor;
}

/* ---- Attention ------------------------------------------------------------------------------ */

typedef enum tw_flag {
  TW_CAUSAL = 1 << 0,
  TW_HAS_SCALE = 1 << 1,
  TW_HAS_WINDOW_LEFT = 1 << 2,
  TW_HAS_WINDOW_RIGHT = 1 << 3,
  TW_HAS_Q_OFFSET = 1 << 4,
  TW_DETERMINISTIC = 1 << 5,   /* Bitwise repeatable gradients. The forward pass always is. */
  TW_BATCH_INVARIANT = 1 << 6, /* A sequence's bits depend on no other sequence, nor on capacity. */
  TW_CHECK_LENGTHS = 1 << 7    /* On a GPU too, report bad lengths and pages. Synchronises. */
} tw_flag;

/* B sequences, H query heads, Hk key/value heads, Sq queries, Sk keys, head sizes D and Dv.
 * Only q, k, v and out are required. Every element of out and lse is written. In the rows of a
 * packed tensor that belong to no sequence, out is 0 and lse is -inf. */
typedef struct tw_attention_args {
  size_t size;

  tw_tensor q;   /* (B, Sq, H, D) */
  tw_tensor k;   /* (B, Sk, Hk, D), of q's type; under a 16-bit q, that or float8 */
  tw_tensor v;   /* (B, Sk, Hk, Dv), of k's type */
  tw_tensor out; /* (B, Sq, H, Dv), of q's type (bfloat16 for float8) or float32 */
  tw_tensor lse; /* (B, H, Sq), float32; float64 when q is */

  const char* backend; /* NULL or "auto": the fastest that accepts. A named one never falls back. */
  uint64_t flags;      /* tw_flag bits. */

  double scale;         /* With TW_HAS_SCALE. Otherwise 1/sqrt(D). */
  int64_t window_left;  /* With TW_HAS_WINDOW_LEFT: keys seen before the query's position. */
  int64_t window_right; /* With TW_HAS_WINDOW_RIGHT: keys seen after it. */
  int64_t q_offset;     /* With TW_HAS_Q_OFFSET: row 0's position. Else kv_length - q_length. */

  tw_tensor q_offsets;  /* int32 (B): one q_offset for each sequence. */
  tw_tensor q_lengths;  /* int32 (B): rows from here on are empty. */
  tw_tensor kv_starts;  /* int32 (B): the first key in use. */
  tw_tensor kv_lengths; /* int32 (B): one past the last key in use. */

  double softcap;         /* 0: none. */
  tw_tensor alibi_slopes; /* float32 (H) or (B, H) */
  tw_tensor sinks;        /* float32 (H) */
  tw_tensor bias;         /* q's type or float32; broadcasts to (B, H, Sq, Sk). */
  tw_tensor mask;         /* bool; broadcasts likewise. True keeps the key. */

  double dropout; /* The probability of dropping a weight, in [0, 1). */
  uint64_t seed;
  tw_tensor device_seed; /* One int64, added to `seed` when the kernel runs. */

  /* Packed batches: sequence b is rows cu_seqlens[b] to cu_seqlens[b + 1] - 1. With
   * cu_seqlens_q, q and out are (Tq, H, D) and lse is (H, Tq). With cu_seqlens_k, k and v are
   * (Tk, Hk, D). Neither goes with a bias or a mask. */
  tw_tensor cu_seqlens_q; /* int32 (B + 1) */
  tw_tensor cu_seqlens_k; /* int32 (B + 1) */
  int64_t max_seqlen_q;   /* No sequence has more queries. */
  int64_t max_seqlen_k;   /* A hint, which never changes a result. */

  /* A paged cache: k is (N, page_size, Hk, D) and v likewise, and key j of sequence b is row
   * j % page_size of page page_table[b][j / page_size]. Sk is max_pages * page_size. An entry whose
   * keys no query sees may hold anything. Forward only, and not with cu_seqlens_k. */
  tw_tensor page_table; /* int32 (B, max_pages) */

  /* A float8 tensor stands for its elements times its scale, which is float32, broadcasts to
   * (B, Hk), and is 1 if absent. Forward only. */
  tw_tensor q_scale;
  tw_tensor k_scale;
  tw_tensor v_scale;

  /* From tw_block_mask_build, with the extents that it was built for. They are Sq and Sk. In a
   * packed or paged batch they count from each sequence's start: the queries are at least the
   * longest sequence's, and keys beyond the mask are hidden. */
  tw_tensor block_mask;
  int64_t block_mask_queries;
  int64_t block_mask_keys;

  /* For the draft tokens of speculative decoding: bool (T, T) or (B, T, T), with T at least the
   * longest sequence's queries. Row i sees key q_offset + j if entry (i, j) is true. It hides no
   * key before q_offset. */
  tw_tensor tree_mask;

  /* Top-k attention: each query token sees only the keys that its list names, and of those only the
   * ones that lengths, causality and the window leave it. int32, of q's shape with K for D, and
   * with Hk heads or no head axis. An entry is a key's position in its sequence, or -1 for none. A
   * key counts as often as it is listed. Forward only, and of the options on scores it goes only
   * with a softcap and sinks. */
  tw_tensor indices;
} tw_attention_args;

/* The table of options: every flag, and every field of tw_attention_args that is not required. The
 * C++ struct Options, the library's checks, the Python mirror and the PyTorch operators' schema all
 * follow from it. The order is that of Options, so new rows go last.
 *
 *   FLAG(name, bit)              A bit of `flags`.
 *   NUMBER(name, type)           A number whose zero means "not given".
 *   OPTIONAL(name, type, bit)    A number that is given when this bit of `flags` is set.
 *   TENSOR(name, dtype)          A tw_tensor. TW_ABSENT if its type depends on other arguments.
 *   STRING(name, default_value)  A string. NULL means the default. */
#define TW_ATTENTION_OPTIONS(FLAG, NUMBER, OPTIONAL, TENSOR, STRING) \
  FLAG(causal, TW_CAUSAL)                                            \
  OPTIONAL(window_left, int64_t, TW_HAS_WINDOW_LEFT)                 \
  OPTIONAL(window_right, int64_t, TW_HAS_WINDOW_RIGHT)               \
  OPTIONAL(scale, double, TW_HAS_SCALE)                              \
  OPTIONAL(q_offset, int64_t, TW_HAS_Q_OFFSET)                       \
  TENSOR(q_offsets, TW_INT32)                                        \
  TENSOR(q_lengths, TW_INT32)                                        \
  TENSOR(kv_starts, TW_INT32)                                        \
  TENSOR(kv_lengths, TW_INT32)                                       \
  NUMBER(softcap, double)                                            \
  TENSOR(alibi_slopes, TW_FLOAT32)                                   \
  TENSOR(sinks, TW_FLOAT32)                                          \
  TENSOR(bias, TW_ABSENT)                                            \
  TENSOR(mask, TW_BOOL)                                              \
  NUMBER(dropout, double)                                            \
  NUMBER(seed, uint64_t)                                             \
  TENSOR(device_seed, TW_INT64)                                      \
  FLAG(deterministic, TW_DETERMINISTIC)                              \
  FLAG(batch_invariant, TW_BATCH_INVARIANT)                          \
  FLAG(check_lengths, TW_CHECK_LENGTHS)                              \
  TENSOR(lse, TW_ABSENT)                                             \
  STRING(backend, "auto")                                            \
  TENSOR(cu_seqlens_q, TW_INT32)                                     \
  TENSOR(cu_seqlens_k, TW_INT32)                                     \
  NUMBER(max_seqlen_q, int64_t)                                      \
  NUMBER(max_seqlen_k, int64_t)                                      \
  TENSOR(page_table, TW_INT32)                                       \
  TENSOR(q_scale, TW_FLOAT32)                                        \
  TENSOR(k_scale, TW_FLOAT32)                                        \
  TENSOR(v_scale, TW_FLOAT32)                                        \
  TENSOR(block_mask, TW_INT32)                                       \
  NUMBER(block_mask_queries, int64_t)                                \
  NUMBER(block_mask_keys, int64_t)                                   \
  TENSOR(tree_mask, TW_BOOL)                                         \
  TENSOR(indices, TW_INT32)

/* One row of that table, for bindings that cannot include this header. */
typedef struct tw_option {
  const char* name;
  const char* type; /* The field's C type, such as "double" or "tw_tensor". "bool" for a flag. */
  size_t offset;    /* Of the field in tw_attention_args. 0 for a flag, which has no field. */
  uint64_t flag;    /* The bit of `flags` that is set when the option is given, or 0. */
  int32_t dtype;    /* The tw_dtype that a tensor must have, or TW_ABSENT. */
} tw_option;

/* The rows in order, and NULL past the last. They are static. */
TW_API const tw_option* tw_attention_option(int32_t index);

/* What a call would do. Set `size`; the library fills in the rest. The strings are static. */
typedef struct tw_plan {
  size_t size;
  size_t workspace_bytes;
  const char* backend;
  const char* kernel;   /* The one that takes the longest sequences. */
  int64_t launch_count; /* tw_attention_launch describes each. */
} tw_plan;

/* Validates `args` and chooses a kernel, touching no tensor. A NULL data pointer stands for
 * memory that is not allocated yet, and will be aligned to 16 bytes. */
TW_API tw_status tw_attention_forward_plan(const tw_context* context, const tw_attention_args* args,
                                           tw_plan* plan);

/* Computes out and lse. On a GPU the work is enqueued on `stream`, a cudaStream_t or hipStream_t;
 * on the CPU it is finished on return. `workspace` is memory on the context's device, aligned to
 * 16 bytes, whose contents do not matter. Calls that may run at once need one each. */
TW_API tw_status tw_attention_forward(tw_context* context, const tw_attention_args* args,
                                      void* workspace, size_t workspace_bytes, void* stream);

/* ---- Gradients ------------------------------------------------------------------------------ */

/* The gradients of a loss. Each has the shape and type of the tensor that it is named for, but
 * d_out always has q's type, and d_q, d_k and d_v may all be float32 instead. Outputs are
 * overwritten, not added to, and are 0 in packed rows that belong to no sequence. */
typedef struct tw_gradients {
  size_t size;

  tw_tensor d_out; /* Input. */
  tw_tensor d_q;
  tw_tensor d_k;
  tw_tensor d_v;

  tw_tensor d_lse;   /* Optional input. */
  tw_tensor d_bias;  /* Optional. Summed over the axes along which the bias is broadcast. */
  tw_tensor d_sinks; /* Optional. */
} tw_gradients;

/* As tw_attention_forward_plan. */
TW_API tw_status tw_attention_backward_plan(const tw_context* context,
                                            const tw_attention_args* args,
                                            const tw_gradients* gradients, tw_plan* plan);

/* Computes the gradients. `args` are those of the forward call, whose out and lse are now required
 * inputs. If they were merged from several shards of the keys, the call gives this shard's d_k and
 * d_v, and its share of d_q. */
TW_API tw_status tw_attention_backward(tw_context* context, const tw_attention_args* args,
                                       const tw_gradients* gradients, void* workspace,
                                       size_t workspace_bytes, void* stream);

/* ---- Looking into a plan -------------------------------------------------------------------- */

/* Both functions take the forward pass if `gradients` is NULL, and otherwise the backward pass.
 * Like the plan functions they touch no tensor. Set the result's `size`; the library fills in the
 * rest. */

typedef struct tw_launch {
  size_t size;
  const char* name;    /* A kernel, or a step such as "split_kv_combine". It is static. */
  int64_t blocks;      /* The size of its grid. On the CPU, roughly its number of tasks. */
  int64_t min_queries; /* It takes the sequences that have at least this many queries, */
  int64_t max_queries; /* and at most this many. */
  int64_t packed_rows; /* With GQA packing: the rows of a tile. Otherwise 0. */
  int64_t kv_splits;   /* The most parts into which it splits the keys of a sequence. */
  size_t workspace_offset;
  size_t workspace_bytes;
} tw_launch;

/* A call's launches, in the order in which they run. */
TW_API tw_status tw_attention_launch(const tw_context* context, const tw_attention_args* args,
                                     const tw_gradients* gradients, int64_t index,
                                     tw_launch* launch);

/* How q, k, v, out and their gradients must lie in memory. */
typedef struct tw_layout {
  size_t size;
  int64_t head_size_multiple;
  /* If not 0: the last stride is 1, and the address and the other strides are non-negative
   * multiples of this many bytes. */
  int64_t row_alignment;
} tw_layout;

/* The layout of the fastest backend that would take the call if the caller first copied its
 * tensors, and padded their heads with zeros, to suit it. {1, 0} if none would. The library never
 * copies. */
TW_API tw_status tw_attention_layout(const tw_context* context, const tw_attention_args* args,
                                     const tw_gradients* gradients, tw_layout* layout);

/* ---- Block masks ---------------------------------------------------------------------------- */

/* A block mask is any set of visible pairs, in a form that lets kernels skip the tiles that it
 * hides. It is built once, in a buffer that the caller owns, and serves both passes of any number
 * of calls. Its contents are opaque, and only the release that built them can read them.
 *
 * It keeps one pattern for each distinct block of 64 x 64 pairs that is partly visible. This gives
 * N for a buffer of int32 (B, H, N) with room for B x H x `capacity` of them. A capacity of 0 gives
 * the default, (queries + keys) / 16 + 16, which is enough for any sorted segment ids. */
TW_API tw_status tw_block_mask_size(int64_t queries, int64_t keys, int64_t capacity, int64_t* n);

typedef struct tw_block_mask_args {
  size_t size;

  /* int32 (B, H, N), contiguous and aligned to 8 bytes. Where B or H is 1, the mask serves every
   * sequence or head. */
  tw_tensor block_mask;
  int64_t queries;
  int64_t keys;
  uint64_t flags; /* 0 or TW_CHECK_LENGTHS. */

  /* The source is one of these four. */
  tw_tensor mask; /* bool; broadcasts to (B, H, Sq, Sk). */

  /* A query sees the keys that have its id. A negative id matches nothing. */
  tw_tensor q_segments;  /* int32; broadcasts to (B, Sq). */
  tw_tensor kv_segments; /* int32; broadcasts to (B, Sk). */

  /* A query sees n intervals of keys, each without its end. They may be empty, or overlap. */
  tw_tensor starts; /* int32; broadcasts to (B, H, Sq, n). */
  tw_tensor ends;   /* Likewise. */

  /* Each block of block_rows queries sees n blocks of block_keys keys. A negative index is no
   * block. If `mask` is given too, it is (B, H, Sq, m x block_keys), and says which pairs are
   * visible in the first m blocks of each list. */
  tw_tensor blocks; /* int32; broadcasts to (B, H, ceil(Sq / block_rows), n). */
  int64_t block_rows;
  int64_t block_keys;

  /* A source may come in strips of rows, in order and one to a call, so that it never exists whole.
   * Sq above is then row_count. first_row is a multiple of 64, and of any block_rows. */
  int64_t first_row;
  int64_t row_count; /* 0: all the rows from first_row on. */
} tw_block_mask_args;

/* Fills the buffer. It needs no workspace, and on a GPU it only enqueues.
 *
 * If the patterns do not fit, the result is TW_WORKSPACE_TOO_SMALL on the CPU or with
 * TW_CHECK_LENGTHS. Otherwise attention gives NaN in the rows that needed the missing ones. */
TW_API tw_status tw_block_mask_build(tw_context* context, const tw_block_mask_args* args,
                                     void* stream);

/* Counts the visible pairs in each part of part_rows x part_keys, or gives -1 where a pattern is
 * missing. `counts` is int64 (B, H, ceil(queries / part_rows), ceil(keys / part_keys)). Of `args`,
 * it reads only block_mask, queries and keys. */
TW_API tw_status tw_block_mask_count(tw_context* context, const tw_block_mask_args* args,
                                     int64_t part_rows, int64_t part_keys, const tw_tensor* counts,
                                     void* stream);

/* ---- Appending to a cache ------------------------------------------------------------------- */

/* New keys and values, and the cache that takes them. The lengths already count them, so attention
 * can be given the same tensor: of a sequence's n new tokens, token i becomes key
 * kv_lengths[b] - n + i. Nothing else in the cache changes.
 *
 * A latent cache's values are the leading columns of its keys. For one, leave out v and v_cache, or
 * give both as those views; a row is written once either way. */
typedef struct tw_append_args {
  size_t size;

  tw_tensor k;          /* (B, S, Hk, D), of any float type */
  tw_tensor v;          /* (B, S, Hk, Dv), of k's type */
  tw_tensor k_cache;    /* (B, Sk, Hk, D), of k's type or float8 */
  tw_tensor v_cache;    /* (B, Sk, Hk, Dv), of k_cache's type */
  tw_tensor kv_lengths; /* int32 (B) */

  uint64_t flags; /* 0 or TW_CHECK_LENGTHS. */

  /* As in tw_attention_args. No two new tokens may be given the same slot. The caches may be views
   * of one pool, if no page that is in use for keys is also in use for values. */
  tw_tensor page_table;

  /* Packed tokens, as with cu_seqlens_q: k and v are (T, Hk, D) and (T, Hk, Dv). */
  tw_tensor cu_seqlens; /* int32 (B + 1) */
  int64_t max_seqlen;

  /* For a float8 cache of wider tokens, which stores x / scale, saturating at 448. Otherwise as in
   * tw_attention_args. */
  tw_tensor k_scale;
  tw_tensor v_scale;

  /* In place of kv_lengths, page_table and cu_seqlens: each token's place, as engines keep it. k
   * and v are then (T, Hk, D) and (T, Hk, Dv), the caches are pages, and slot s is row s %
   * page_size of page s / page_size. A token with a negative slot is padding, and is skipped on
   * every device. */
  tw_tensor slot_mapping; /* int32 or int64 (T) */
} tw_append_args;

/* Writes the tokens into the cache. It needs no workspace. On the CPU it runs on the calling
 * thread. On a GPU, unless checked, a token whose position or page is out of range is dropped. */
TW_API tw_status tw_cache_append(tw_context* context, const tw_append_args* args, void* stream);

/* ---- Merging -------------------------------------------------------------------------------- */

#define TW_MAX_PARTS 16

/* The results of the same queries for disjoint sets of keys, and the result for their union. Where
 * a part's lse is -inf, its out is not read. At most one part may have had the sinks. */
typedef struct tw_merge_args {
  size_t size;

  int64_t count;         /* 1 to TW_MAX_PARTS. To merge more, merge in groups, in float32. */
  const tw_tensor* outs; /* `count` of one type and shape: (B, Sq, H, Dv) or (Tq, H, Dv). */
  const tw_tensor* lses; /* Likewise: (B, H, Sq) or (H, Tq), float32; float64 when outs are. */

  tw_tensor out; /* Of the parts' type or float32. If they are float32, also of a 16-bit type. */
  tw_tensor lse; /* Optional. */
} tw_merge_args;

/* Computes out and lse. It needs no workspace. On the CPU it runs on the calling thread. */
TW_API tw_status tw_merge(tw_context* context, const tw_merge_args* args, void* stream);

typedef struct tw_merge_gradients {
  size_t size;

  tw_tensor d_out;         /* Input, of any type that out may have. */
  const tw_tensor* d_outs; /* `count` outputs, of the parts' type. 0 where a part is empty. */
  const tw_tensor* d_lses; /* Likewise. */
  tw_tensor d_lse;         /* Optional input. */
} tw_merge_gradients;

/* Computes the gradients of the parts. It ignores args->out and args->lse. */
TW_API tw_status tw_merge_backward(tw_context* context, const tw_merge_args* args,
                                   const tw_merge_gradients* gradients, void* stream);

#ifdef __cplusplus
}
#endif
/* NOLINTEND(modernize-*,performance-enum-size) */

#endif /* TILEWISE_TILEWISE_H */
