/* Runs the model beside this program on generated inputs, and prints each output's shape and first values.
 *
 *     ./example [DIM=SIZE]...     an open dim that is not named here gets a small size that the model accepts
 */
#define _GNU_SOURCE
#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "example_sizes.h"
#include "relay_onnx.h"

enum { VALUES_SHOWN = 8, LONGEST_PATH = 4096 };

/* Each system has its own name for the library, and its own way to find this program. */
#if defined(_WIN32)
#include <windows.h>
#define LIBRARY "model.dll"

static char *find_own_folder_end(char *path) {
  wchar_t wide[LONGEST_PATH];
  if (!GetModuleFileNameW(NULL, wide, LONGEST_PATH)) return NULL;
  return WideCharToMultiByte(CP_UTF8, 0, wide, -1, path, LONGEST_PATH, NULL, NULL) ? strrchr(path, '\\') : NULL;
}
#elif defined(__APPLE__)
#include <mach-o/dyld.h>
#define LIBRARY "model.dylib"

static char *find_own_folder_end(char *path) {
  return _NSGetExecutablePath(path, &(uint32_t){LONGEST_PATH}) == 0 ? strrchr(path, '/') : NULL;
}
#else
#include <unistd.h>
#define LIBRARY "model.so"

static char *find_own_folder_end(char *path) {
  return readlink("/proc/self/exe", path, LONGEST_PATH) > 0 ? strrchr(path, '/') : NULL;
}
#endif

static void *allocate(size_t count, size_t size) {
  void *memory = calloc(count ? count : 1, size);
  if (!memory) {
    fputs("error: out of memory\n", stderr);
    exit(2);
  }
  return memory;
}

static int is(const RelayOnnxPort *port, const char *dtype) { return strcmp(port->dtype, dtype) == 0; }

/* The size that a setting such as batch=4 gives to the dim, or -1. */
static int64_t size_in(const char *setting, const char *dim) {
  size_t length = strlen(dim);
  if (strncmp(setting, dim, length) != 0 || setting[length] != '=') return -1;
  char *end;
  int64_t size = strtoll(setting + length + 1, &end, 10);
  return *end || end == setting + length + 1 ? -1 : size;
}

static int sizes_a_dim(const char *setting, const RelayOnnxModel *model) {
  const RelayOnnxPort *port;
  for (int i = 0; (port = relay_onnx_input(model, i)); i++) {
    for (int axis = 0; axis < port->rank; axis++) {
      if (port->dim_names[axis] && size_in(setting, port->dim_names[axis]) >= 0) return 1;
    }
  }
  return 0;
}

static int is_named(const RelayOnnxPort *port, const char *ending) {
  const char *dot = strrchr(port->name, '.');
  return dot && strcmp(dot, ending) == 0;
}

/* Strings are two tensors: NAME.offsets, and right after it NAME.bytes. */
static int are_strings(const RelayOnnxPort *offsets, const RelayOnnxPort *bytes) {
  return is_named(offsets, ".offsets") && is(offsets, "int64") && is_named(bytes, ".bytes") && is(bytes, "uint8");
}

static int64_t chosen_size(const char *dim, char **settings) {
  for (; *settings; settings++) {
    if (size_in(*settings, dim) >= 0) return size_in(*settings, dim);
  }
  for (const char *const *setting = EXAMPLE_SIZES; *setting; setting++) {
    if (size_in(*setting, dim) >= 0) return size_in(*setting, dim);
  }
  return 1;
}

/* Floats go from -1 to 1. Integers alternate between 1 and 0, which serve as indices and masks. Other types are 0. */
static RelayOnnxTensor generate(const RelayOnnxPort *port, char **settings) {
  int64_t *shape = allocate((size_t)port->rank, sizeof *shape);
  size_t count = 1;
  for (int axis = 0; axis < port->rank; axis++) {
    shape[axis] = port->shape[axis] < 0 ? chosen_size(port->dim_names[axis], settings) : port->shape[axis];
    if (__builtin_mul_overflow(count, shape[axis], &count)) count = SIZE_MAX;
  }
  char *data = allocate(count, port->element_size);
  for (size_t i = 0; i < count; i++) {
    double real = (double)(i * 7 % 17) / 8 - 1;
    if (is(port, "float32")) ((float *)data)[i] = (float)real;
    if (is(port, "float64")) ((double *)data)[i] = real;
    if (!strstr(port->dtype, "float")) data[i * port->element_size] = i % 2 == 0;
  }
  return (RelayOnnxTensor){data, count * port->element_size, port->rank, shape};
}

/* Each string is "1". The offsets have their shape already. */
static RelayOnnxTensor generate_bytes(RelayOnnxTensor *offsets) {
  size_t count = offsets->size / sizeof(int64_t);
  char *bytes = allocate(count, sizeof "1");
  for (size_t i = 0; i < count; i++) {
    ((int64_t *)offsets->data)[i] = (int64_t)(i * sizeof "1");
    bytes[i * sizeof "1"] = '1';
  }
  int64_t *shape = allocate(1, sizeof *shape);
  *shape = (int64_t)(count * sizeof "1");
  return (RelayOnnxTensor){bytes, count * sizeof "1", 1, shape};
}

/* Names come from the model, so control characters in them are kept from the terminal. */
static void print_text(FILE *stream, const char *text) {
  for (const unsigned char *c = (const unsigned char *)text; *c; c++) {
    fprintf(stream, *c < ' ' || *c == 127 ? "\\x%02x" : "%c", *c);
  }
}

static void print_element(const RelayOnnxPort *port, const void *data, size_t i) {
  uint64_t bits = 0;
  memcpy(&bits, (const char *)data + i * port->element_size, port->element_size);
  if (is(port, "float32")) printf(" %.9g", ((const float *)data)[i]);
  else if (is(port, "float64")) printf(" %.17g", ((const double *)data)[i]);
  else if (is(port, "int8")) printf(" %d", (int8_t)bits);
  else if (is(port, "int16")) printf(" %d", (int16_t)bits);
  else if (is(port, "int32")) printf(" %d", (int32_t)bits);
  else if (is(port, "int64")) printf(" %" PRId64, (int64_t)bits);
  else if (is(port, "bool") || strstr(port->dtype, "uint")) printf(" %" PRIu64, bits);
  else printf(" 0x%" PRIx64, bits); /* C has no such type */
}

static void print_output(const RelayOnnxPort *port, const RelayOnnxTensor *tensor) {
  size_t count = tensor->size / port->element_size;
  print_text(stdout, port->name);
  printf(": %s[", port->dtype);
  for (int axis = 0; axis < tensor->rank; axis++) printf("%s%" PRId64, axis ? ", " : "", tensor->shape[axis]);
  printf("] =");
  for (size_t i = 0; i < count && i < VALUES_SHOWN; i++) print_element(port, tensor->data, i);
  puts(count > VALUES_SHOWN ? " ..." : "");
}

static void print_strings(const RelayOnnxPort *port, const RelayOnnxTensor *offsets, const RelayOnnxTensor *bytes) {
  size_t count = offsets->size / sizeof(int64_t);
  print_text(stdout, port->name);
  printf(": string[%zu] =", count);
  for (size_t i = 0; i < count && i < VALUES_SHOWN; i++) {
    fputs(" \"", stdout);
    print_text(stdout, (const char *)bytes->data + ((const int64_t *)offsets->data)[i]);
    fputs("\"", stdout);
  }
  puts(count > VALUES_SHOWN ? " ..." : "");
}

static int report_error(void) {
  fputs("error: ", stderr);
  print_text(stderr, relay_onnx_last_error());
  fputs("\n", stderr);
  return 2;
}

int main(int argc, char **argv) {
  char path[LONGEST_PATH + sizeof LIBRARY] = "";
  char *folder_end = find_own_folder_end(path);
  if (argc < 1 || !folder_end) return 2;
  strcpy(folder_end + 1, LIBRARY);

  RelayOnnxModel *model = relay_onnx_create(path, 0);
  if (!model) return report_error();
  for (int i = 1; i < argc; i++) {
    if (sizes_a_dim(argv[i], model)) continue;
    fprintf(stderr, "error: '%s' is not DIM=SIZE for an open dim of the model's inputs\n", argv[i]);
    relay_onnx_destroy(model);
    return 2;
  }
  int input_count = relay_onnx_input_count(model), output_count = relay_onnx_output_count(model);
  RelayOnnxTensor *inputs = allocate((size_t)input_count, sizeof *inputs);
  RelayOnnxTensor *outputs = allocate((size_t)output_count, sizeof *outputs);
  for (int i = 0; i < input_count; i++) {
    const RelayOnnxPort *port = relay_onnx_input(model, i);
    int is_bytes = i > 0 && are_strings(relay_onnx_input(model, i - 1), port);
    inputs[i] = is_bytes ? generate_bytes(&inputs[i - 1]) : generate(port, argv + 1);
  }

  RelayOnnxState *state = relay_onnx_state_count(model) ? relay_onnx_state_create(model) : NULL;
  int status = state ? relay_onnx_run_with_state(model, state, inputs, outputs) : relay_onnx_run(model, inputs, outputs);
  if (status != 0) status = report_error();
  for (int i = 0; status == 0 && i < output_count; i++) {
    const RelayOnnxPort *port = relay_onnx_output(model, i);
    if (i > 0 && are_strings(relay_onnx_output(model, i - 1), port)) print_strings(port, &outputs[i - 1], &outputs[i]);
    else print_output(port, &outputs[i]);
  }

  for (int i = 0; i < input_count; i++) {
    free((void *)inputs[i].data);
    free((void *)inputs[i].shape);
  }
  free(inputs);
  free(outputs);
  relay_onnx_state_destroy(state);
  relay_onnx_destroy(model);
  return status;
}
