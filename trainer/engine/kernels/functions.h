// exp and erf for Inductor's loops. torch's own call a library for each vector, and so spill all
// registers. These are inlined, within 2 units in the last place and 1e-6, and pass NaN on.

namespace train {

template <class Vector>
inline Vector exp(const Vector& x) {
  return x.exp();
}

template <class Vector>
inline Vector erf(const Vector& x) {
  return x.erf();
}

#if defined(CPU_CAPABILITY_AVX2) || defined(CPU_CAPABILITY_AVX512)

using Floats = at::vec::Vectorized<float>;

template <class... Higher>
C10_ALWAYS_INLINE Floats polynomial(Floats x, float lowest, Higher... higher) {
  if constexpr (sizeof...(higher))
    return at::vec::fmadd(polynomial(x, higher...), x, Floats(lowest));
  else
    return Floats(lowest);
}

// It is 0 below -87.7 and infinite above 88.4, where the exponent's bits run out.
C10_ALWAYS_INLINE Floats exp(Floats x) {
  using Words = uint32_t __attribute__((vector_size(sizeof x)));
  x = at::vec::clamp(x, Floats(-88.0f), Floats(89.0f));
  // Adding it rounds to a whole number, and leaves that in the low bits with the exponent's bias.
  const Floats rounder(0x1.8p23f + 127);
  const Floats biased = at::vec::fmadd(x, Floats(1.44269504f), rounder);
  const Floats doublings = biased - rounder;
  x = at::vec::fmadd(doublings, Floats(-0x1.62e4p-1f), x);  // ln 2, in two parts
  x = at::vec::fmadd(doublings, Floats(-0x1.7f7d1cp-20f), x);
  const Floats power = c10::bit_cast<Floats>(c10::bit_cast<Words>(biased) << 23);
  return power * polynomial(x, 1, 1, 1 / 2.f, 1 / 6.f, 1 / 24.f, 1 / 120.f, 1 / 720.f, 1 / 5040.f);
}

// By formula 7.1.26 of Abramowitz and Stegun, as in torch.
C10_ALWAYS_INLINE Floats erf(Floats x) {
  const Floats t = Floats(1) / at::vec::fmadd(x.abs(), Floats(0.3275911f), Floats(1));
  const Floats series =
      polynomial(t, -0.254829592f, 0.284496736f, -1.421413741f, 1.453152027f, -1.061405429f);
  return at::vec::fmadd(series * t, exp((x * x).neg()), Floats(1)) ^ (x & Floats(-0.0f));
}

template <int N>
C10_ALWAYS_INLINE at::vec::VectorizedN<float, N> exp(at::vec::VectorizedN<float, N> x) {
  for (int at = 0; at < N; at++) x[at] = exp(x[at]);
  return x;
}

template <int N>
C10_ALWAYS_INLINE at::vec::VectorizedN<float, N> erf(at::vec::VectorizedN<float, N> x) {
  for (int at = 0; at < N; at++) x[at] = erf(x[at]);
  return x;
}

#endif

}  // namespace train
