/* Which of a library's CPU levels runs. */
#include "context.h"

#if defined(__x86_64__) || defined(__aarch64__)

/* Each has the table of `FEATURES`, by Linux's names. A feature's generation is the first of the `GENERATIONS` that,
 * as a cap, leaves it in use. */
#if defined(__x86_64__)
#include "features_x86.h"
#else
#include "features_arm.h"
#endif

#define CAP "RELAY_ONNX_CPU_LEVEL"

/* In the header, a level is its name and its features, with spaces between them and a comma at the end. */
static size_t word_length(const char *word) { return strcspn(word, " ,"); }

static bool is_word(const char *word, const char *text) {
  return word_length(word) == strlen(text) && memcmp(word, text, strlen(text)) == 0;
}

/* The first of a level's features that this CPU lacks or that is of a later generation, or NULL. */
static const char *first_missing(const Processor *processor, const char *level, int generation) {
  for (const char *word = level; *(word += word_length(word)) == ' ';) {
    const Feature *feature = FEATURES;
    for (word++; feature->name && !is_word(word, feature->name);) feature++;
    if (!feature->name || feature->generation > generation || !has_feature(processor, feature)) return word;
  }
  return NULL;
}

static int generation_named(const char *name) {
  for (int generation = 0; GENERATIONS[generation]; generation++) {
    if (strcmp(name, GENERATIONS[generation]) == 0) return generation;
  }
  return INT32_MAX;
}

/* The last level that this CPU can run. A cap never rules out the first. */
static bool choose_level(Model *model, Failure *failure) {
  const Processor processor = this_processor();
  const char *cap = getenv(CAP) ? getenv(CAP) : "";
  int generation = generation_named(cap);
  bool is_past_cap = false;
  const char *levels = field_at(&relay_onnx_header, CPU_LEVELS);
  int count = 0;
  model->level = -1;
  for (const char *level = levels; *level && !is_past_cap; level = strchr(level, ',') + 1, count++) {
    if (!first_missing(&processor, level, count ? generation : INT32_MAX)) model->level = count;
    is_past_cap = is_word(level, cap);
  }
  if (*cap && count > 1 && generation == INT32_MAX && !is_past_cap) {
    return fail(failure, BAD_INPUT, CAP " is '%s', which is neither a level of this library nor one like '%s'", cap,
                GENERATIONS[0]);
  }
  if (model->level >= 0) return true;
  const char *missing = first_missing(&processor, levels, INT32_MAX);
  return fail(failure, BAD_INPUT,
              "the model needs a CPU feature that this machine lacks: %.*s; compile it for the target 'portable'",
              (int)word_length(missing), missing);
}

#else

static bool choose_level(Model *model, Failure *failure) {
  (void)failure;
  model->level = 0;
  return true;
}

#endif

/* The program calls this. */
INTERNAL int relay_onnx_level(Context *context) { return context->model->level; }
