// Metal's names in C++ for OpenCL, which has the same address spaces. Only for a syntax check.

#pragma OPENCL EXTENSION cl_khr_fp16 : enable

#define device __global
#define constant __constant
#define threadgroup __local

typedef unsigned char uchar;
typedef unsigned int uint;
typedef uint uint3 __attribute__((ext_vector_type(3)));

template <typename To, typename From>
To as_type(From value);

namespace metal {

enum class mem_flags { mem_threadgroup };
void threadgroup_barrier(mem_flags);
int simd_sum(int);
int simd_prefix_exclusive_sum(int);
int min(int, int);
bool isnan(float);

namespace precise {
float exp(float);
}

// A vector, since clang 14 cannot copy a struct without the generic address space.
typedef float float2 __attribute__((ext_vector_type(2)));
template <typename T, int Rows, int Columns>
using simdgroup_matrix = float2;
#define thread_elements() xy

template <typename Matrix>
void simdgroup_multiply_accumulate(__private Matrix& d, Matrix a, Matrix b, Matrix c);

}  // namespace metal
