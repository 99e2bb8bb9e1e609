// The ways in which any tensor argument can be wrong.
#pragma once

#include <string>
#include <tilewise/tilewise.hpp>

// Calls spoil(message, change) for each way in which the named tensor can be malformed.
template <class Spoil>
void for_each_malformation(const std::string& name, Spoil spoil) {
  spoil(" has NULL data", [](tw_tensor& t) { t.data = nullptr; });
  spoil(" has dtype 259", [](tw_tensor& t) { t.dtype = 256 + TW_FLOAT32; });
  spoil(" has data but dtype TW_ABSENT", [](tw_tensor& t) { t.dtype = TW_ABSENT; });
  spoil(" is ", [](tw_tensor& t) { t.dtype = t.dtype == TW_BOOL ? TW_INT32 : TW_BOOL; });
  spoil(" has rank 5", [](tw_tensor& t) { t.rank = 5; });
  spoil(" has rank -1", [](tw_tensor& t) { t.rank = -1; });
  spoil(" has shape (-1", [](tw_tensor& t) { t.shape[0] = -1; });
  spoil(" has shape (4294967298", [](tw_tensor& t) { t.shape[0] = (std::int64_t{1} << 32) + 2; });
  spoil(" is on cuda:1; expected cpu", [](tw_tensor& t) { t.device = tilewise::cuda(1); });
  if (name != "q" && name != "cu_seqlens_q" && name != "cu_seqlens")
    spoil(" has shape (7", [](tw_tensor& t) { t.shape[0] = 7; });
  if (name != "device_seed")
    spoil(" has strides (", [](tw_tensor& t) { t.strides[0] = INT64_MIN; });
  if (name != "mask")
    spoil(" starts 1 bytes into", [](tw_tensor& t) { t.data = static_cast<char*>(t.data) + 1; });
}
