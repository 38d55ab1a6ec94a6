/* Runs a model that relay-onnx has compiled. No Python is involved. */
#ifndef RELAY_ONNX_H
#define RELAY_ONNX_H

#include <stddef.h>
#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif

/* A loaded model. It runs one call at a time; create one for each thread, and they will share the weights. */
typedef struct RelayOnnxModel RelayOnnxModel;

/* What the model declares for one input or output. It lives as long as the model. */
typedef struct {
  const char *name;             /* in UTF-8, as the ONNX model spells it */
  const char *dtype;            /* NumPy's name: "float32", "int64", "bool", "bfloat16"... */
  size_t element_size;          /* in bytes; a type of under 8 bits takes one */
  int rank;
  const int64_t *shape;         /* -1 for a dim that is known only at run time */
  const char *const *dim_names; /* the name of each such dim, and NULL for the others */
} RelayOnnxPort;

/* Elements of the port's dtype, in row-major order without gaps. Any alignment will do.
 *
 * A tensor of strings x is two of these. x.bytes has them end to end in UTF-8, each with a NUL after it. x.offsets
 * comes before it and has the shape of x, with an int64_t for each string that says where it starts. */
typedef struct {
  const void *data;
  size_t size; /* of the data, in bytes */
  int rank;
  const int64_t *shape;
} RelayOnnxTensor;

/* Load a library, which runs its code. With 0 threads it uses every core that this process may. NULL on failure.
 * The path is UTF-8 on Windows too. A static archive lacks this function: its own header has one that needs no path. */
RelayOnnxModel *relay_onnx_create(const char *path, int threads);

int relay_onnx_input_count(const RelayOnnxModel *model);
int relay_onnx_output_count(const RelayOnnxModel *model);

/* NULL if there is no such position. */
const RelayOnnxPort *relay_onnx_input(const RelayOnnxModel *model, int position);
const RelayOnnxPort *relay_onnx_output(const RelayOnnxModel *model, int position);

/* Run on one tensor for each input, and fill in one for each output. 0 on success; after -1 the model still works.
 *
 * The outputs belong to the model and must not be written to. They last until the next run has succeeded, so they
 * can be its inputs. */
int relay_onnx_run(RelayOnnxModel *model, const RelayOnnxTensor *inputs, RelayOnnxTensor *outputs);

/* What a model that was compiled with a state carries from one run to the next. Those tensors are not among its inputs
 * and outputs. A model serves any number of states, and each call on one counts as a call on that model. */
typedef struct RelayOnnxState RelayOnnxState;

/* How many tensors a state of this model has, and the input that each stands for. NULL if there is no such position. */
int relay_onnx_state_count(const RelayOnnxModel *model);
const RelayOnnxPort *relay_onnx_state_port(const RelayOnnxModel *model, int position);

/* Zeros, with the dim that grows empty. NULL on failure, here and for a copy. */
RelayOnnxState *relay_onnx_state_create(RelayOnnxModel *model);
RelayOnnxState *relay_onnx_state_copy(const RelayOnnxState *state);

/* Copy a tensor in, or out. 0 on success. What `get` gives lasts until the next `get` on this state; its data is NULL if
 * the tensor has been neither set nor computed. */
int relay_onnx_state_set(RelayOnnxState *state, int position, const RelayOnnxTensor *tensor);
int relay_onnx_state_get(RelayOnnxState *state, int position, RelayOnnxTensor *tensor);

/* relay_onnx_run for such a model. After -1 the state is as it was. */
int relay_onnx_run_with_state(RelayOnnxModel *model, RelayOnnxState *state, const RelayOnnxTensor *inputs,
                              RelayOnnxTensor *outputs);

/* NULL is allowed. A state may outlive its model, whose memory is then freed with the last of its states. */
void relay_onnx_state_destroy(RelayOnnxState *state);

/* Why the last call that failed on this thread did. */
const char *relay_onnx_last_error(void);

/* NULL is allowed. */
void relay_onnx_destroy(RelayOnnxModel *model);

#ifdef __cplusplus
}
#endif
#endif
