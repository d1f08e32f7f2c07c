// Stands in for ATen/Parallel.h. As there, loops are serial unless the file is compiled with -fopenmp.
#pragma once

#include "checks.h"

#ifdef _OPENMP
#include <omp.h>

#include <exception>
#endif

namespace rlkernel {

class ThreadNumber {
 public:
  explicit ThreadNumber(int number) : before_(thread_number()) { set_thread_number(number); }
  ~ThreadNumber() { set_thread_number(before_); }

 private:
  int before_;
};

inline bool worth_threads([[maybe_unused]] int64_t count, [[maybe_unused]] int64_t grain) {
#ifdef _OPENMP
  start_threads();
  return count > grain && !in_parallel_region() && thread_count() > 1;
#else
  return false;
#endif
}

// Gives each thread one chunk, the same that PyTorch would.
template <class Body>
void share_out(int64_t begin, int64_t end, int64_t grain, const Body& body) {
#ifdef _OPENMP
  std::exception_ptr failure;
#pragma omp parallel
  {
    const int64_t count = end - begin, most = grain > 0 ? (count + grain - 1) / grain : INT64_MAX;
    const int64_t threads = omp_get_num_threads() < most ? omp_get_num_threads() : most;
    const int64_t chunk = (count + threads - 1) / threads, first = begin + omp_get_thread_num() * chunk;
    try {
      ThreadNumber number(omp_get_thread_num());
      if (first < end) body(first, first + chunk < end ? first + chunk : end);
    } catch (...) {
#pragma omp critical
      if (!failure) failure = std::current_exception();
    }
  }
  if (failure) std::rethrow_exception(failure);
#endif
}

}  // namespace rlkernel

namespace at {
inline namespace slim {

inline int64_t divup(int64_t x, int64_t y) { return (x + y - 1) / y; }
inline int get_num_threads() { return rlkernel::thread_count(); }
inline int get_thread_num() { return rlkernel::thread_number(); }
inline void set_num_threads(int count) { rlkernel::set_thread_count(count); }
inline bool in_parallel_region() { return rlkernel::in_parallel_region(); }

template <class Body>
void parallel_for(int64_t begin, int64_t end, int64_t grain, const Body& body) {
  if (begin >= end) return;
  if (end - begin > 1 && rlkernel::worth_threads(end - begin, grain)) return rlkernel::share_out(begin, end, grain, body);
  rlkernel::ThreadNumber number(0);
  body(begin, end);
}

template <class T, class Body, class Combine>
T parallel_reduce(int64_t begin, int64_t end, int64_t grain, const T identity, const Body& body, const Combine& combine) {
  TORCH_CHECK(grain >= 0);
  if (begin >= end) return identity;
  if (!rlkernel::worth_threads(end - begin, grain)) {
    rlkernel::ThreadNumber number(0);
    return body(begin, end, identity);
  }
  const int threads = get_num_threads();
  struct Parts {
    std::optional<T>* of;
    ~Parts() { delete[] of; }
  } parts{new std::optional<T>[threads]};
  rlkernel::share_out(begin, end, grain, [&](int64_t first, int64_t last) {
    parts.of[get_thread_num()] = body(first, last, identity);
  });
  T total = identity;
  for (int thread = 0; thread < threads; ++thread) total = combine(total, parts.of[thread].value_or(identity));
  return total;
}

}  // namespace slim
}  // namespace at
