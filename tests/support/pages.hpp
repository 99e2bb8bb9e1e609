// Dense keys and values, dealt out to a paged cache that is as hostile as the contract allows.
#pragma once

#include "support/array.hpp"

namespace support {

struct Case;

// All are absent if the case has no page size.
struct Pages {
  Array k, v, table;
};

// Gives every sequence the first one's rows in the pages that they share.
void share_prefix(const Case& spec, Array& dense);

// Most table entries that are not in use are wild. The first and the last page, where a clamped one
// would lead, belong to no sequence and hold NaN.
Pages paginate(const Case& spec, const Array& k, const Array& v);

}  // namespace support
