/* levels.c's features on aarch64, where only the system may ask the CPU. */
#if defined(__APPLE__)
#include <sys/sysctl.h>
#else
#include <sys/auxv.h>
#endif

typedef struct {
  const char *name;
  int generation;
  int word; /* on Linux: AT_HWCAP, or AT_HWCAP2 */
  int bit;
  const char *sysctl; /* on macOS */
} Feature;

static const char *const GENERATIONS[] = {"generic", NULL};

#define ARM "hw.optional.arm.FEAT_"

static const Feature FEATURES[] = {
    {"asimd", 0, 0, 1, "hw.optional.neon"},
    {"crc32", 1, 0, 7, "hw.optional.armv8_crc32"},
    {"atomics", 1, 0, 8, "hw.optional.armv8_1_atomics"},
    {"asimdhp", 1, 0, 10, ARM "FP16"},
    {"asimdrdm", 1, 0, 12, ARM "RDM"},
    {"jscvt", 1, 0, 13, ARM "JSCVT"},
    {"fcma", 1, 0, 14, ARM "FCMA"},
    {"lrcpc", 1, 0, 15, ARM "LRCPC"},
    {"sha3", 1, 0, 17, ARM "SHA3"},
    {"asimddp", 1, 0, 20, ARM "DotProd"},
    {"sve", 1, 0, 22, ARM "SVE"},
    {"asimdfhm", 1, 0, 23, ARM "FHM"},
    {"flagm", 1, 0, 27, ARM "FlagM"},
    {"sve2", 1, 1, 1, ARM "SVE2"},
    {"frint", 1, 1, 8, ARM "FRINTTS"},
    {"i8mm", 1, 1, 13, ARM "I8MM"},
    {"bf16", 1, 1, 14, ARM "BF16"},
    {"sme", 1, 1, 23, ARM "SME"},
    {"cssc", 1, 1, 34, ARM "CSSC"},
    {"mops", 1, 1, 43, ARM "MOPS"},
    {0},
};

typedef struct {
  unsigned long words[2];
} Processor;

#if defined(__APPLE__)
static Processor this_processor(void) { return (Processor){{0}}; }

static bool has_feature(const Processor *processor, const Feature *feature) {
  (void)processor;
  int is_there = 0;
  return sysctlbyname(feature->sysctl, &is_there, &(size_t){sizeof is_there}, NULL, 0) == 0 && is_there;
}
#else
static Processor this_processor(void) {
  enum { SECOND_HWCAP = 26 }; /* old C libraries have no name for it */
  return (Processor){{getauxval(AT_HWCAP), getauxval(SECOND_HWCAP)}};
}

static bool has_feature(const Processor *processor, const Feature *feature) {
  return processor->words[feature->word] >> feature->bit & 1;
}
#endif
