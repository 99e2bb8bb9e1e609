// The shared library, loaded at run time, and a problem with several tasks in each pass.
#pragma once

#include <dlfcn.h>
#include <tilewise/tilewise.h>

#include <cmath>
#include <cstdio>
#include <cstdlib>
#include <vector>

inline void require(bool condition, const char* expectation) {
  if (condition) return;
  static_cast<void>(std::fprintf(stderr, "expected %s\n", expectation));
  std::_Exit(1);
}

class Library {
 public:
  explicit Library(const char* path = TILEWISE_LIBRARY) : handle_(dlopen(path, RTLD_NOW)) {
    require(handle_ != nullptr, "the library to load");
  }

  template <class Function>
  Function* find(const char* name) const {
    return reinterpret_cast<Function*>(dlsym(handle_, name));
  }

  void unload() const { require(dlclose(handle_) == 0, "dlclose to succeed"); }

 private:
  void* handle_;
};

#define FUNCTION(library, name) (library).find<decltype(name)>(#name)

// All scores are equal, so every row of out is the mean of v, and d_v is the mean of d_out. The
// constructor allocates all the memory that a run needs.
class Attention {
 public:
  explicit Attention(const Library& library, int heads = 8, int threads = 0)
      : library_(library), heads_(heads) {
    const tw_context_options options{.size = sizeof options, .threads = threads};
    require(FUNCTION(library, tw_context_create)(&options, &context_) == TW_OK, "a context");
    for (std::size_t i = 0; i < ramp_.size(); ++i) {
      const std::size_t row = i / heads / kSize;
      ramp_[i] = static_cast<float>(row);
    }
  }
  ~Attention() { FUNCTION(library_, tw_context_destroy)(context_); }
  Attention(const Attention&) = delete;
  Attention& operator=(const Attention&) = delete;

  void prepare() {
    require(FUNCTION(library_, tw_context_prepare)(context_, nullptr) == TW_OK, "to prepare");
  }

  // Runs both passes, and checks their results.
  void run() {
    out_.assign(out_.size(), NAN);
    d_v_.assign(d_v_.size(), NAN);
    const tw_attention_args args{
        .size = sizeof args,
        .q = rows(zeros_),
        .k = rows(zeros_),
        .v = rows(ramp_),
        .out = rows(out_),
        .lse = {lse_.data(), {}, TW_FLOAT32, 3, {1, heads_, kLength}, {0, kLength, 1}}};
    const tw_gradients gradients{sizeof gradients, rows(ramp_), rows(d_q_), rows(d_k_), rows(d_v_)};
    check(FUNCTION(library_, tw_attention_forward)(context_, &args, nullptr, 0, nullptr), out_);
    check(FUNCTION(library_, tw_attention_backward)(context_, &args, &gradients, workspace_.data(),
                                                    workspace_.size() * sizeof(float), nullptr),
          d_v_);
  }

 private:
  static constexpr int kLength = 128;
  static constexpr int kSize = 16;
  using Floats = std::vector<float>;

  tw_tensor rows(Floats& data) const {
    return {
        data.data(), {}, TW_FLOAT32, 4, {1, kLength, heads_, kSize}, {0, heads_ * kSize, kSize, 1}};
  }

  void check(tw_status status, const Floats& means) const {
    require(status == TW_OK, FUNCTION(library_, tw_last_error)());
    for (const float mean : means) require(std::abs(mean - (kLength - 1) / 2.0) < 1e-3, "the mean");
  }

  const Library& library_;
  int heads_;
  tw_context* context_ = nullptr;
  Floats zeros_ = Floats(kLength * heads_ * kSize);
  Floats ramp_ = zeros_, out_ = zeros_, lse_ = zeros_, d_q_ = zeros_, d_k_ = zeros_, d_v_ = zeros_;
  Floats workspace_ = zeros_;
};
