// What the body of a step needs, as AOTInductor writes it. It stands in for AOTInductor's model
// container, which takes longer to compile than most steps do.

#include <c10/util/generic_math.h>
#include <torch/csrc/inductor/aoti_runtime/scalar_to_tensor.h>
#include <torch/csrc/inductor/aoti_runtime/utils.h>
#include <torch/csrc/inductor/aoti_torch/generated/c_shim_aten.h>
#include <torch/csrc/inductor/aoti_torch/generated/c_shim_cpu.h>

#include <array>
#include <optional>

using namespace torch::aot_inductor;

extern "C" void train_product(const int64_t* plan, const void* a, const void* b, void* out);

namespace {

constexpr int64_t LARGEST_KEPT = 1 << 14;

struct Kept {
  std::vector<int64_t> sizes;
  AtenTensorHandle tensor;
};

struct Step {
  std::vector<ConstantHandle> constants, *constants_ = &constants;
  const int32_t device_idx_ = -1;
  std::vector<Kept> kept;
  size_t asked = 0;

  void add_constant(const char* bytes, std::vector<int64_t> sizes, std::vector<int64_t> strides,
                    int32_t dtype) {
    AtenTensorHandle tensor;
    AOTI_TORCH_ERROR_CODE_CHECK(aoti_torch_create_tensor_from_blob(
        (void*)bytes, sizes.size(), sizes.data(), strides.data(), 0, dtype,
        aoti_torch_device_type_cpu(), device_idx_, &tensor));
    constants.emplace_back(tensor);
  }

  // It hides torch's function. Small buffers are kept from step to step, as making them would be
  // a fifth of a small step. Every step asks for them in the same order.
  AOTITorchError aoti_torch_empty_strided(int64_t axes, const int64_t* sizes,
                                          const int64_t* strides, int32_t dtype, int32_t device,
                                          int32_t index, AtenTensorHandle* made) {
    const auto make = [&](AtenTensorHandle* to) {
      return ::aoti_torch_empty_strided(axes, sizes, strides, dtype, device, index, to);
    };
    int64_t elements = 1;
    for (int64_t at = 0; at < axes; at++) elements *= sizes[at];
    if (asked == kept.size()) {
      kept.push_back({{sizes, sizes + axes}, nullptr});
      if (elements <= LARGEST_KEPT) AOTI_TORCH_ERROR_CODE_CHECK(make(&kept.back().tensor));
    }
    const Kept& first = kept[asked++];
    // A size may follow the data, as after indexing by a mask.
    const bool fits = first.tensor && std::equal(sizes, sizes + axes, first.sizes.begin());
    return fits ? aoti_torch_new_tensor_handle(first.tensor, made) : make(made);
  }

  Step();

  // It only calls kernels, in thousands of lines that an optimizer would take long over.
#ifdef __clang__
  __attribute__((optnone))
#else
  __attribute__((optimize("O0")))
#endif
  void run(AtenTensorHandle* input_handles);
};

}  // namespace

// Returns what went wrong, if anything did.
extern "C" const char* train_step(const AtenTensorHandle* tensors, int64_t count) {
  thread_local std::string failure;
  const bool recorded = aoti_torch_grad_mode_is_enabled();
  aoti_torch_grad_mode_set_enabled(false);
  failure.clear();
  try {
    static Step step;
    std::vector<AtenTensorHandle> handles(count);  // a run consumes them
    for (int64_t at = 0; at < count; at++)
      AOTI_TORCH_ERROR_CODE_CHECK(aoti_torch_new_tensor_handle(tensors[at], &handles[at]));
    step.asked = 0;
    step.run(handles.data());
  } catch (const std::exception& error) {
    failure = std::string("the compiled step failed: ") + error.what();
  }
  aoti_torch_grad_mode_set_enabled(recorded);
  return failure.empty() ? nullptr : failure.c_str();
}
