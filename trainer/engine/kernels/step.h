// What the body of a step needs, as AOTInductor writes it. It stands in for AOTInductor's model
// container, which takes longer to compile than most steps do.
//
// BUFFERS names the base of `Step`, whose members hide torch's functions of the same names. Either
// keeps small buffers from step to step, as every step asks for them in the same order.

#include <c10/util/generic_math.h>
#include <torch/csrc/inductor/aoti_runtime/scalar_to_tensor.h>
#include <torch/csrc/inductor/aoti_runtime/utils.h>
#include <torch/csrc/inductor/aoti_torch/generated/c_shim_aten.h>
#include <torch/csrc/inductor/aoti_torch/generated/c_shim_cpu.h>

#include <array>
#include <cstdlib>
#include <memory>
#include <optional>

using namespace torch::aot_inductor;

extern "C" void train_product(const int64_t* plan, const void* a, const void* b, void* out);

namespace {

using Tensor = AtenTensorHandle;

constexpr int64_t LARGEST_KEPT = 1 << 14;

// For a step that calls some of torch's operators.
struct Tensors {
  using Inputs = Tensor*;

  struct Kept {
    std::vector<int64_t> sizes;
    Tensor tensor;
  };

  std::vector<Tensor> handles;
  std::vector<Kept> kept;
  size_t asked = 0;

  Inputs begin(const Tensor* tensors, int64_t count) {
    handles.resize(count);  // a run consumes them
    for (int64_t at = 0; at < count; at++)
      AOTI_TORCH_ERROR_CODE_CHECK(aoti_torch_new_tensor_handle(tensors[at], &handles[at]));
    asked = 0;
    return handles.data();
  }

  AOTITorchError aoti_torch_empty_strided(int64_t axes, const int64_t* sizes,
                                          const int64_t* strides, int32_t dtype, int32_t device,
                                          int32_t index, Tensor* made) {
    const auto make = [&](Tensor* to) {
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
};

// For a step of loops and products alone, with fixed sizes. Handles are a tenth of a small step.
struct Pointers {
  using Inputs = const Tensor*;

  struct Buffer {
    char* data = nullptr;
    int64_t element_bytes = 0;
    std::shared_ptr<void> owner;  // of a large one

    void* data_ptr() const { return data; }
    void reset() { owner.reset(); }
  };

  using AtenTensorHandle = Buffer;
  struct RAIIAtenTensorHandle : Buffer {
    explicit RAIIAtenTensorHandle(Buffer& made) : Buffer(std::move(made)) {}
  };

  std::vector<Buffer> kept;
  size_t asked = 0;

  Inputs begin(const Tensor* tensors, int64_t) {
    asked = 0;
    return tensors;
  }

  static std::vector<Buffer> steal_from_raw_handles_to_raii_handles(Inputs tensors, size_t count) {
    std::vector<Buffer> buffers(count);
    for (size_t at = 0; at < count; at++) {
      void* data;
      int32_t dtype;
      AOTI_TORCH_ERROR_CODE_CHECK(aoti_torch_get_data_ptr(tensors[at], &data));
      AOTI_TORCH_ERROR_CODE_CHECK(aoti_torch_get_dtype(tensors[at], &dtype));
      buffers[at] = {(char*)data, (int64_t)aoti_torch_dtype_element_size(dtype)};
    }
    return buffers;
  }

  AOTITorchError aoti_torch_empty_strided(int64_t axes, const int64_t* sizes,
                                          const int64_t* strides, int32_t dtype, int32_t, int32_t,
                                          Buffer* made) {
    if (asked == kept.size()) kept.emplace_back();
    Buffer& own = kept[asked++];
    if (!own.data) {
      int64_t span = 1;
      for (int64_t at = 0; at < axes; at++)
        if (sizes[at]) span += (sizes[at] - 1) * strides[at];
      const int64_t element_bytes = aoti_torch_dtype_element_size(dtype);
      void* data;
      if (posix_memalign(&data, 64, span * element_bytes)) throw std::bad_alloc();
      *made = {(char*)data, element_bytes, {data, std::free}};
      if (span > LARGEST_KEPT) return AOTI_TORCH_SUCCESS;
      own = std::move(*made);
    }
    *made = {own.data, own.element_bytes};
    return AOTI_TORCH_SUCCESS;
  }

  static Buffer reinterpret_tensor_wrapper(const Buffer& of, int64_t, const int64_t*,
                                           const int64_t*, int64_t offset) {
    return {of.data + offset * of.element_bytes, of.element_bytes, of.owner};
  }

  static Buffer wrap_with_raii_handle_if_needed(Buffer buffer) { return buffer; }
};

struct Step : BUFFERS {
  std::vector<ConstantHandle> constants, *constants_ = &constants;
  const int32_t device_idx_ = -1;

  void add_constant(const char* bytes, std::vector<int64_t> sizes, std::vector<int64_t> strides,
                    int32_t dtype) {
    Tensor tensor;
    AOTI_TORCH_ERROR_CODE_CHECK(aoti_torch_create_tensor_from_blob(
        (void*)bytes, sizes.size(), sizes.data(), strides.data(), 0, dtype,
        aoti_torch_device_type_cpu(), device_idx_, &tensor));
    constants.emplace_back(tensor);
  }

  Step();

  // It only calls kernels, in thousands of lines that an optimizer would take long over.
#ifdef __clang__
  __attribute__((optnone))
#else
  __attribute__((optimize("O0")))
#endif
  void run(Inputs input_handles);
};

}  // namespace

extern "C" bool train_calls_torch() { return std::is_same_v<BUFFERS, Tensors>; }

// Returns what went wrong, if anything did.
extern "C" const char* train_step(const Tensor* tensors, int64_t count) {
  thread_local std::string failure;
  const bool recorded = aoti_torch_grad_mode_is_enabled();
  aoti_torch_grad_mode_set_enabled(false);
  failure.clear();
  try {
    static Step step;
    step.run(step.begin(tensors, count));
  } catch (const std::exception& error) {
    failure = std::string("the compiled step failed: ") + error.what();
  }
  aoti_torch_grad_mode_set_enabled(recorded);
  return failure.empty() ? nullptr : failure.c_str();
}
