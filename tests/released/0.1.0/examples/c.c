/* Causal attention and its gradients on the CPU, from C99. */

#include <stdio.h>
#include <stdlib.h>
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
  float lse[kLength];
  const tw_attention_args args = {
      .size = sizeof args,
      .q = tensor(zeros),
      .k = tensor(zeros),
      .v = tensor(v),
      .out = tensor(out),
      .lse = {lse, {TW_CPU, 0}, TW_FLOAT32, 3, {1, 1, kLength}, {0, 0, 1}},
      .flags = TW_CAUSAL};

  tw_context* context = NULL;
  tw_status status = tw_context_create(NULL, &context);
  if (status == TW_OK) status = tw_attention_forward(context, &args, NULL, 0, NULL);

  /* Given the gradient of a loss with respect to out, here 2, 4, 6, 8 again, those of the inputs.
   */
  float d_q[kLength][kHeadSize];
  float d_k[kLength][kHeadSize];
  float d_v[kLength][kHeadSize];
  const tw_gradients gradients = {.size = sizeof gradients,
                                  .d_out = tensor(v),
                                  .d_q = tensor(d_q),
                                  .d_k = tensor(d_k),
                                  .d_v = tensor(d_v)};
  tw_plan plan = {.size = sizeof plan};
  if (status == TW_OK) status = tw_attention_backward_plan(context, &args, &gradients, &plan);
  void* workspace = malloc(plan.workspace_bytes + 1);
  if (status == TW_OK)
    status =
        tw_attention_backward(context, &args, &gradients, workspace, plan.workspace_bytes, NULL);
  free(workspace);

  tw_context_destroy(context);
  if (status != TW_OK) {
    puts(tw_last_error());
    return 1;
  }
  printf("%g %g %g %g\n", out[0][0], out[1][0], out[2][0], out[3][0]); /* 2 3 4 5 */
  printf("%g %g %g %g\n", d_v[0][0], d_v[1][0], d_v[2][0], d_v[3][0]); /* 8 6 4 2 */
  return 0;
}
