// The library that checked extensions run on: the functions of gradcheck/abi.h, and those that Python calls.
// It is for x86-64 Linux and GCC.
#include <c10/core/CPUAllocator.h>
#include <c10/core/StorageImpl.h>
#include <dlfcn.h>

#include "callbacks.h"
#include "loops.h"

namespace at {
class TensorBase;
}

// From Python and from torch's bindings, whose headers take long to compile.
struct _object;
_object* THPVariable_Wrap(const at::TensorBase&);
extern "C" {
void* PyGILState_GetThisThreadState();
int PyGILState_Ensure();
void PyGILState_Release(int);
void Py_DecRef(_object*);
}

namespace gradcheck {
namespace {

// A tensor as Python sees it, with the interpreter locked.
class PythonTensor {
 public:
  explicit PythonTensor(const void* tensor) : object(THPVariable_Wrap(*static_cast<const at::TensorBase*>(tensor))) {}

  ~PythonTensor() {
    Py_DecRef(object);
    PyGILState_Release(lock_);
  }

 private:
  const int lock_ = PyGILState_Ensure();

 public:
  _object* const object;
};

// What a storage held before it moved. Other code may still have the address of a CPU tensor's.
c10::DataPtr earlier_memory[SLOTS];
std::vector<SiteNumber> marked_sites;

void release_storage(void* context) {
  Slot& slot = *static_cast<Slot*>(context);
  earlier_memory[arena.number_of(slot)].clear();
  arena.release(slot);
}

const char* text_of(const char* text) { return text; }
const char* text_of(const std::string& text) { return text.c_str(); }

Block& running_block(Place place) {
  if (watcher().role != Role::kernel) stop(Kind::unsimulated, place, "device code that runs on the host");
  return *Block::running;
}

}  // namespace

void launch(const Configuration& configuration, const Bytes* arguments, void (*thread)(void*), void* closure) {
  if (watcher().role == Role::kernel) stop(Kind::unsimulated, GRADCHECK_CALLER, "a launch from inside a kernel");
  Launch launch(configuration, GRADCHECK_CALLER);
  launch.describe([&] { thread(closure); });
  launch.run(arguments, thread, closure);
}

void launch_by_address(const Configuration& configuration, const void* function, void** values) {
  Launch launch(configuration, GRADCHECK_CALLER);
  // A kernel looks at none of its arguments while it describes itself.
  const Kernel& kernel = launch.describe(reinterpret_cast<void (*)()>(const_cast<void*>(function)));
  std::vector<Bytes> arguments;
  for (size_t i = 0; kernel.sizes[i]; ++i) arguments.push_back({values[i], kernel.sizes[i]});
  arguments.push_back({});
  auto thread = [&] { kernel.call(function, values); };
  launch.run(arguments.data(), [](void* closure) { (*static_cast<decltype(thread)*>(closure))(); }, &thread);
}

void allow_shared_bytes(const void* kernel, size_t bytes) { Launch::allowed_shared_bytes[kernel] = bytes; }
void described(const Kernel& kernel) { Launch::described(kernel, GRADCHECK_CALLER); }
void ran_to_end() { Block::running->note_end(); }

void* static_shared(const Array& array) { return arena.claim(Space::shared, array).data; }
void* dynamic_shared() { return Launch::dynamic_shared().data; }
int barrier(int vote) { return running_block(GRADCHECK_CALLER).barrier(vote, GRADCHECK_CALLER); }
unsigned converged_lanes() { return running_block(GRADCHECK_CALLER).converged_lanes(GRADCHECK_CALLER); }

unsigned meet_lanes(unsigned mask, uint64_t value, const uint64_t** values) {
  return running_block(GRADCHECK_CALLER).meet_lanes(mask, value, values, GRADCHECK_CALLER);
}

int undefined_byte() {
  if (!conditions.watches && conditions.filled_lanes.empty()) return 0;
  const Touch touch = watcher().touch(Verb::load, GRADCHECK_CALLER);
  if (conditions.watches) watcher().add({Kind::undefined_lane, touch});
  return conditions.filled_lanes.contains(touch.site) ? 0x40 : 0;  // about 3 as a float
}

void before_atomic(void* address, size_t size, Atomic sort) {
  Block& block = running_block(GRADCHECK_CALLER);
  if (sort != Atomic::on_float) {
    // A thread that comes back to one address may be spinning on a lock that another of its block holds.
    static std::pair<void*, uint32_t> last;
    const std::pair here(address, watcher().races->order.thread);
    if (std::exchange(last, here) == here) block.let_others_run();
    last = here;
    watcher().races->order.synchronise(address, true);
  }
  const uint8_t flags =
      (sort == Atomic::conditional ? Touch::CONDITIONAL : 0) | (sort == Atomic::on_integer ? Touch::ON_INTEGER : 0);
  on_access({static_cast<char*>(address), size, Verb::atomic, flags, size}, GRADCHECK_CALLER);
}

void fence() {
  running_block(GRADCHECK_CALLER);
  watcher().settle();
  watcher().races->order.fence();
}

void trap(const char* reason) { stop(Kind::trap, GRADCHECK_CALLER, reason); }

void unsimulated(const char* feature) {
  watcher().may_call_python = true;
  stop(Kind::unsimulated, GRADCHECK_CALLER, feature);
}

// Called in place of a function whose source could not be built.
void unbuilt(const char* reason) {
  watcher().may_call_python = true;
  stop({.kind = Kind::unbuilt, .text = reason});
}

void name_next_tensor(const char* name) { watcher().next_name = name; }

void* pointer_of(const void* tensor) {
  Watcher& self = watcher();
  self.settle();
  self.may_call_python = true;
  Faults::catch_signals();
  const SiteNumber site = self.site_of(GRADCHECK_CALLER);
  return python.pointer_of(PythonTensor(tensor).object, std::exchange(self.next_name, nullptr), site);
}

void wrong_type(const char* text) {
  watcher().may_call_python = true;
  stop({.kind = Kind::wrong_type,
        .touch = watcher().touch(Verb::load, GRADCHECK_CALLER),
        .array = {std::exchange(watcher().next_name, nullptr)},
        .text = text});
}

void left_blank(const void* tensor) {
  python.left_blank(PythonTensor(tensor).object, watcher().site_of(GRADCHECK_CALLER));
}

void* allocate(size_t bytes, bool is_managed) {
  constexpr uint32_t BLANK = 0x7FE5A5A5;  // as blanks.py has it for float32
  Slot& slot = arena.claim(is_managed ? Space::managed : Space::device, {"the memory from cudaMalloc", bytes, 4});
  slot.blank = BLANK;
  if (!conditions.fills_allocations) std::fill_n(reinterpret_cast<uint32_t*>(slot.data), bytes / 4, BLANK);
  return slot.data;
}

void release(void* memory) {
  if (arena.contains(memory)) arena.release(arena[arena.number_of(memory)]);
}

void copy(void* to, const void* from, size_t bytes) { copy_checked(to, from, bytes, GRADCHECK_CALLER, true); }
void fill(void* to, int byte, size_t bytes) { fill_checked(to, byte, bytes, GRADCHECK_CALLER, true); }

extern "C" {

// TORCH_CHECK and TORCH_INTERNAL_ASSERT end in these. Only the second has a fifth argument.
#define GRADCHECK_CHECK(symbol, Text)                                                                        \
  void real_##symbol(const char*, const char*, uint32_t, Text, const void*) asm(#symbol);                    \
  void __wrap_##symbol(const char* function, const char* file, uint32_t line, Text text, const void* more) { \
    watcher().may_call_python |= PyGILState_GetThisThreadState() != nullptr;                                 \
    if (watcher().may_call_python)                                                                           \
      watcher().add({.kind = Kind::failed_check,                                                             \
                     .touch = watcher().touch(Verb::load, GRADCHECK_CALLER),                                 \
                     .text = text_of(text)});                                                                \
    real_##symbol(function, file, line, text, more);                                                         \
  }

GRADCHECK_CHECK(_ZN3c106detail14torchCheckFailEPKcS2_jS2_, const char*)
GRADCHECK_CHECK(_ZN3c106detail14torchCheckFailEPKcS2_jRKNSt7__cxx1112basic_stringIcSt11char_traitsIcESaIcEEE,
                const std::string&)
GRADCHECK_CHECK(_ZN3c106detail23torchInternalAssertFailEPKcS2_jS2_S2_, const char*)
GRADCHECK_CHECK(
    _ZN3c106detail23torchInternalAssertFailEPKcS2_jS2_RKNSt7__cxx1112basic_stringIcSt11char_traitsIcESaIcEEE,
    const char*)

// Returns false if the process may not reserve enough addresses.
bool gradcheck_connect(const Python* callbacks) {
  python = *callbacks;
  return arena.is_reserved() && stacks;
}

void gradcheck_loaded(const char* folder, bool has_thread_locals) {
  static bool any_has = false;
  images.refresh(folder);
  any_has |= has_thread_locals;
  conditions.watches_plain_memory = !any_has;  // the threads of a loop would all share one copy
}

// Move a storage into a slot, unless it is in one, and return the slot's number.
int gradcheck_adopt(c10::StorageImpl* storage, bool is_host, size_t element, bool is_float, uint64_t blank) {
  if (!arena.contains(storage->data())) {
    Slot& slot = arena.claim(is_host ? Space::host : Space::device, {nullptr, storage->nbytes()});
    std::memcpy(slot.data, storage->data(), slot.size);
    c10::DataPtr earlier = storage->set_data_ptr({slot.data, &slot, release_storage, c10::kCPU});
    if (is_host) earlier_memory[arena.number_of(slot)] = std::move(earlier);
  }
  Slot& slot = arena[arena.number_of(storage->data())];
  slot.array.element = element;
  slot.is_float = is_float;
  slot.blank = blank;
  return arena.number_of(slot);
}

// Move a storage back to ordinary memory, which frees its slot.
void gradcheck_evict(c10::StorageImpl* storage) {
  c10::DataPtr memory = c10::GetCPUAllocator()->allocate(storage->nbytes());
  std::memcpy(memory.get(), storage->data(), storage->nbytes());
  storage->set_data_ptr_noswap(std::move(memory));
}

bool gradcheck_holds(const void* address) { return arena.contains(address); }

// Begin with another kernel log: no site is marked, and nothing is filled.
void gradcheck_begin_log(bool watches, bool fills_allocations) {
  watcher().settle();
  conditions.watches = watches;
  conditions.fills_allocations = fills_allocations;
  conditions.has_marks = false;
  conditions.filled_lanes.clear();
  ++conditions.epoch;
  for (SiteNumber site : std::exchange(marked_sites, {})) sites[site].is_marked = false;
  for (int slot = 0; slot < SLOTS; ++slot) arena[slot].is_filled = false;
}

// Report what the extension's own threads have left, which may not call Python themselves.
void gradcheck_flush() {
  watcher().settle();
  watcher().may_call_python = true;
  watcher().report_host_events();
}

void gradcheck_mark(SiteNumber site) {
  sites[site].is_marked = conditions.has_marks = true;
  marked_sites.push_back(site);
}

void gradcheck_fill_lanes(SiteNumber site) { conditions.filled_lanes.insert(site); }
void gradcheck_fill_shared(int slot) { arena[slot].is_filled = true; }

// Returns the library of one of a site's calls and sets its offset there, or returns null after the last call.
const char* gradcheck_call_of(SiteNumber site, int depth, uint64_t* offset) {
  Dl_info library;
  if (depth >= SITE_DEPTH || !sites[site].calls[depth] || !dladdr(sites[site].calls[depth], &library)) return nullptr;
  *offset = sites[site].calls[depth] - static_cast<char*>(library.dli_fbase);
  return library.dli_fname;
}

}  // extern "C"

}  // namespace gradcheck
