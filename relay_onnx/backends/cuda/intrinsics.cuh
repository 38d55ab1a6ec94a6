// What the generated kernels call, beside CUDA's own functions.

template <class To, class From> static __device__ __forceinline__ To bit_cast(From from) {
  To to;
  memcpy(&to, &from, sizeof to);
  return to;
}

static __device__ __forceinline__ void raise_atomically(char *place, long long value) {
  atomicMax((long long *)place, value);
}

#ifdef __CUDACC__
#define INTRINSIC static __device__ __forceinline__ void

// From sm_90 on, a kernel in a graph starts while the one before it runs. No tensor may be touched before this.
// nvcc moves the loads of a __restrict__ pointer ahead of it, so kernels have none.
INTRINSIC await_earlier_kernels() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.wait;" ::: "memory");
  asm volatile("griddepcontrol.launch_dependents;");
#endif
}

// Between registers and aligned shared memory. nvcc joins separate accesses only now and then.
template <int bytes> struct Vector { using Type = unsigned char; };
template <> struct Vector<2> { using Type = unsigned short; };
template <> struct Vector<4> { using Type = float; };
template <> struct Vector<8> { using Type = float2; };
template <> struct Vector<16> { using Type = float4; };

template <int bytes> INTRINSIC load_vector(char *registers, char *memory) {
  auto vector = *(typename Vector<bytes>::Type *)memory;
  memcpy(registers, &vector, bytes);
}

template <int bytes> INTRINSIC store_vector(char *registers, char *memory) {
  typename Vector<bytes>::Type vector;
  memcpy(&vector, registers, bytes);
  *(decltype(vector) *)memory = vector;
}

// Start to copy aligned bytes into shared memory, or zeros if they do not exist.
template <int bytes> INTRINSIC start_copy(char *to, char *from, bool exists) {
#if __CUDA_ARCH__ >= 800
  unsigned place = __cvta_generic_to_shared(to), count = exists ? bytes : 0;
  if (bytes == 16) asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;" ::"r"(place), "l"(from), "r"(count));
  else asm volatile("cp.async.ca.shared.global [%0], [%1], %2, %3;" ::"r"(place), "l"(from), "n"(bytes), "r"(count));
#else
  using Run = typename Vector<bytes>::Type;
  *(Run *)to = exists ? *(Run *)from : Run{};
#endif
}

INTRINSIC end_copy_group() {
#if __CUDA_ARCH__ >= 800
  asm volatile("cp.async.commit_group;" ::: "memory");
#endif
}

// Wait for this thread's copies, except those of its latest few groups.
template <int latest> INTRINSIC await_copies() {
#if __CUDA_ARCH__ >= 800
  asm volatile("cp.async.wait_group %0;" ::"n"(latest) : "memory");
#endif
}

#if __CUDA_ARCH__ >= 800
// Four 8x8 matrices of halves, or two. Lane 8m + r gives the address of row r of matrix m.
template <int count, bool transposed> INTRINSIC load_matrices(char *to, char *row) {
  unsigned *r = (unsigned *)to, place = __cvta_generic_to_shared(row);
#define LOAD(form, ...) asm volatile("ldmatrix.sync.aligned.m8n8." form : __VA_ARGS__ : "r"(place) : "memory")
#define FOUR(order) \
  LOAD("x4" order ".shared.b16 {%0, %1, %2, %3}, [%4];", "=r"(r[0]), "=r"(r[1]), "=r"(r[2]), "=r"(r[3]))
#define TWO(order) LOAD("x2" order ".shared.b16 {%0, %1}, [%2];", "=r"(r[0]), "=r"(r[1]))
  if (count == 4 && transposed) FOUR(".trans");
  else if (count == 4) FOUR("");
  else if (transposed) TWO(".trans");
  else TWO("");
}

// `upper` and `lower` each point to two neighbouring sums.
#define MMA(type)                                                                                     \
  INTRINSIC mma_##type(char *upper, char *lower, char *left, char *right) {                           \
    float *u = (float *)upper, *l = (float *)lower;                                                   \
    unsigned *a = (unsigned *)left, *b = (unsigned *)right;                                           \
    asm volatile("mma.sync.aligned.m16n8k16.row.col.f32." #type "." #type ".f32 "                     \
                 "{%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"                    \
                 : "+f"(u[0]), "+f"(u[1]), "+f"(l[0]), "+f"(l[1])                                     \
                 : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b[0]), "r"(b[1]));                 \
  }
MMA(f16)
MMA(bf16)
#endif
#endif
