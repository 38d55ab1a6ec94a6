/* levels.c's features on x86-64. The CPU says which it has, and which of its registers the system saves. */
#include <cpuid.h>

/* The words of `cpuid` that matter. */
enum { BASIC_C, LEAF_7_B, LEAF_7_C, LEAF_7_D, LEAF_7_1_A, EXTENDED_C, WORD_COUNT };

/* Bits of XCR0. */
enum { YMM = 0x6, ZMM = 0xE6, TILES = 0x60000 };

typedef struct {
  const char *name;
  int generation;
  int word;
  int bit;
  unsigned registers;
} Feature;

static const char *const GENERATIONS[] = {"x86-64", "x86-64-v2", "x86-64-v3", "x86-64-v4", NULL};

static const Feature FEATURES[] = {
    {"pni", 1, BASIC_C, 0, 0},
    {"ssse3", 1, BASIC_C, 9, 0},
    {"sse4_1", 1, BASIC_C, 19, 0},
    {"sse4_2", 1, BASIC_C, 20, 0},
    {"popcnt", 1, BASIC_C, 23, 0},
    {"fma", 2, BASIC_C, 12, YMM},
    {"movbe", 2, BASIC_C, 22, 0},
    {"avx", 2, BASIC_C, 28, YMM},
    {"f16c", 2, BASIC_C, 29, YMM},
    {"bmi1", 2, LEAF_7_B, 3, 0},
    {"avx2", 2, LEAF_7_B, 5, YMM},
    {"bmi2", 2, LEAF_7_B, 8, 0},
    {"adx", 2, LEAF_7_B, 19, 0},
    {"abm", 2, EXTENDED_C, 5, 0},
    {"sse4a", 2, EXTENDED_C, 6, 0},
    {"xop", 2, EXTENDED_C, 11, YMM},
    {"fma4", 2, EXTENDED_C, 16, YMM},
    {"tbm", 2, EXTENDED_C, 21, 0},
    {"gfni", 3, LEAF_7_C, 8, 0},
    {"avx_vnni", 3, LEAF_7_1_A, 4, YMM},
    {"avx512f", 3, LEAF_7_B, 16, ZMM},
    {"avx512dq", 3, LEAF_7_B, 17, ZMM},
    {"avx512ifma", 3, LEAF_7_B, 21, ZMM},
    {"avx512cd", 3, LEAF_7_B, 28, ZMM},
    {"avx512bw", 3, LEAF_7_B, 30, ZMM},
    {"avx512vl", 3, LEAF_7_B, 31, ZMM},
    {"avx512vbmi", 3, LEAF_7_C, 1, ZMM},
    {"avx512_vbmi2", 3, LEAF_7_C, 6, ZMM},
    {"avx512_vnni", 3, LEAF_7_C, 11, ZMM},
    {"avx512_bitalg", 3, LEAF_7_C, 12, ZMM},
    {"avx512_vpopcntdq", 3, LEAF_7_C, 14, ZMM},
    {"avx512_fp16", 3, LEAF_7_D, 23, ZMM},
    {"avx512_bf16", 3, LEAF_7_1_A, 5, ZMM},
    {"amx_bf16", 3, LEAF_7_D, 22, TILES},
    {"amx_tile", 3, LEAF_7_D, 24, TILES},
    {0},
};

/* Asking takes microseconds in a virtual machine, so it is done once. */
typedef struct {
  unsigned words[WORD_COUNT];
  unsigned saved_registers;
} Processor;

static Processor this_processor(void) {
  enum { HAS_XGETBV = 1 << 27 };
  Processor found = {{0}, 0};
  unsigned *words = found.words;
  unsigned last_subleaf = 0;
  unsigned unused;
  __get_cpuid(1, &unused, &unused, &words[BASIC_C], &unused);
  __get_cpuid(0x80000001, &unused, &unused, &words[EXTENDED_C], &unused);
  __get_cpuid_count(7, 0, &last_subleaf, &words[LEAF_7_B], &words[LEAF_7_C], &words[LEAF_7_D]);
  if (last_subleaf >= 1) __get_cpuid_count(7, 1, &words[LEAF_7_1_A], &unused, &unused, &unused);
  if (words[BASIC_C] & HAS_XGETBV) __asm__("xgetbv" : "=a"(found.saved_registers), "=d"(unused) : "c"(0));
  return found;
}

static bool has_feature(const Processor *processor, const Feature *feature) {
  bool are_saved = (processor->saved_registers & feature->registers) == feature->registers;
  return are_saved && processor->words[feature->word] >> feature->bit & 1;
}
