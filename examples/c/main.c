/* Causal attention on the CPU, from C99. */

#include <stdio.h>
#include <tilewise/tilewise.h>

enum { kLength = 4, kHeadSize = 8 };

/* One sequence with one head: (B, S, H, D). */
static tw_tensor tensor(float rows[kLength][kHeadSize]) {
  const tw_tensor result = {.data = rows,
                            .dtype = TW_FLOAT32,
                            .rank = 4,
                            .shape = {1, kLength, 1, kHeadSize},
                            .strides = {0, kHeadSize, 0, 1}};
  return result;
}

int main(void) {
  /* With equal scores, row i averages the first i + 1 values. */
  float zeros[kLength][kHeadSize] = {{0}};
  float v[kLength][kHeadSize] = {{2}, {4}, {6}, {8}};
  float out[kLength][kHeadSize];
  const tw_attention_args args = {.size = sizeof args,
                                  .q = tensor(zeros),
                                  .k = tensor(zeros),
                                  .v = tensor(v),
                                  .out = tensor(out),
                                  .flags = TW_CAUSAL};

  tw_context* context = NULL;
  tw_status status = tw_context_create(NULL, &context);
  if (status == TW_OK) status = tw_attention_forward(context, &args, NULL, 0, NULL);
  tw_context_destroy(context);
  if (status != TW_OK) {
    puts(tw_last_error());
    return 1;
  }
  printf("%g %g %g %g\n", out[0][0], out[1][0], out[2][0], out[3][0]); /* 2 3 4 5 */
  return 0;
}
