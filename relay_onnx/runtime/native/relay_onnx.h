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

/* Elements of the port's dtype, in row-major order without gaps. Any alignment will do. */
typedef struct {
  const void *data;
  size_t size; /* of the data, in bytes */
  int rank;
  const int64_t *shape;
} RelayOnnxTensor;

/* Load a library, which runs its code. With 0 threads it uses every core that this process may. NULL on failure. */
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

/* Why the last call that failed on this thread did. */
const char *relay_onnx_last_error(void);

/* NULL is allowed. */
void relay_onnx_destroy(RelayOnnxModel *model);

#ifdef __cplusplus
}
#endif
#endif
