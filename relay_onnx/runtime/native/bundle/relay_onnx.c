/* relay_onnx.h. This finds a library's entry, and the library does the rest. */
#define _GNU_SOURCE
#include "relay_onnx.h"

#include "running.h"
#include "system.h"

#if defined(__linux__)
#include "format1.h"
#endif

typedef struct {
  Bytes library;
  Bytes separate_weights;
  Code code;
} Source;

static const Header *find_header(Bytes file) {
  for (size_t start = 0; holds(file, start, sizeof(Header)); start += ALIGNMENT) {
    if (memcmp(file.data + start, MAGIC, strlen(MAGIC)) == 0) return (const Header *)(file.data + start);
  }
  return NULL;
}

static bool check_header(const char *path, Bytes file, const Header *header) {
  if (!header) return fail(&last_failure, BAD_INPUT, "%s is a binary that relay-onnx did not make", path);
  if (header->format != FORMAT) {
    return fail(&last_failure, BAD_INPUT, "%s has format version %" PRIu64 ", and this reads up to %d", path,
                header->format, FORMAT);
  }
  Bytes rest = {(const char *)header, file.size - (size_t)((const char *)header - file.data)};
  int field_count = 0;
  if (holds(rest, sizeof *header, header->fields_size)) {
    for (size_t at = 0; at < header->fields_size; at++) field_count += !rest.data[sizeof *header + at];
  }
  bool has_weights = !header->weights_offset || holds(rest, header->weights_offset, header->weights_size);
  if (field_count < FIRST_PORT_FIELD || !has_weights) return is_damaged(path, &last_failure);
  return check_architecture(path, field_at(header, ARCHITECTURE), &last_failure);
}

static RelayOnnxModel *load(Source *source, const char *path, int threads) {
  if (!relay_onnx_map(path, &source->library, &last_failure)) return NULL;
  if (!relay_onnx_check_binary(path, source->library, &last_failure)) return NULL;
#if defined(__linux__)
  if (has_format1(source->library)) {
    return relay_onnx_start(&FORMAT1_ENTRY, NULL, &(Format1File){path, source->library}, threads);
  }
#endif
  const Header *header = find_header(source->library);
  if (!check_header(path, source->library, header)) return NULL;
  Bytes embedded = {(const char *)header + header->weights_offset, header->weights_offset ? header->weights_size : 0};
  if (!header->weights_offset && !map_weights(path, field_at(header, WEIGHTS_FILE), header->weights_size,
                                              &source->separate_weights, &last_failure)) {
    return NULL;
  }
  if (!relay_onnx_open_code(path, source->library, embedded, &source->code, &last_failure)) return NULL;
  const Entry *entry = relay_onnx_find_symbol(source->code, "relay_onnx_entry");
  if (!entry) {
    fail(&last_failure, BAD_INPUT, "the functions of %s are hidden; link it again", path);
    return NULL;
  }
  const char *weights = header->weights_offset ? embedded.data : source->separate_weights.data;
  return relay_onnx_start(entry, relay_onnx_find_symbol(source->code, "relay_onnx_state_entry"), weights, threads);
}

static void unload(void *argument) {
  Source *source = argument;
  if (source->code.handle) relay_onnx_close_code(source->code);
  relay_onnx_unmap(source->separate_weights);
  relay_onnx_unmap(source->library);
  free(source);
}

RelayOnnxModel *relay_onnx_create(const char *path, int threads) {
  if (!path || threads < 0) {
    refuse("give the path of a library, and 0 or more threads");
    return NULL;
  }
  Source *source = calloc(1, sizeof *source);
  if (!source) {
    refuse("out of memory");
    return NULL;
  }
  RelayOnnxModel *model = load(source, path, threads);
  if (!model) {
    unload(source);
    return NULL;
  }
  model->source = source;
  model->unload = unload;
  return model;
}
