"""Everything that depends on the operating system. No other package calls it directly, and ruff checks that."""

from outcrop.system.common import DIRECT_ALIGNMENT as DIRECT_ALIGNMENT
from outcrop.system.native import native
from outcrop.system.paths import discard_stdout as discard_stdout
from outcrop.system.paths import home as home
from outcrop.system.paths import sync as sync
from outcrop.system.paths import user_path as user_path
from outcrop.system.paths import write_atomically as write_atomically
from outcrop.system.paths import writing_private as writing_private

# Files
File = native.File
Watch = native.Watch
disk_advice = native.disk_advice
extend_sparsely = native.extend_sparsely
make_private_folder = native.make_private_folder
replace = native.replace
touch = native.touch
write_direct = native.write_direct

# Memory and processors
allocate = native.allocate
available_ram = native.available_ram
limit_heaps = native.limit_heaps
memory_advice = native.memory_advice
place_workers = native.place_workers
ram_limit = native.ram_limit
release_free_memory = native.release_free_memory
run_at_full_speed = native.run_at_full_speed
usable_cores = native.usable_cores

# The GPU's driver
has_wddm = native.has_wddm
nvidia_driver = native.nvidia_driver
pinning_budget = native.pinning_budget
vram_budget = native.vram_budget

# This process
CPU_LIBRARY = native.CPU_LIBRARY
END_OF_INPUT_KEYS = native.END_OF_INPUT_KEYS
EVENT_LOOP = native.EVENT_LOOP
EXIT_BROKEN_PIPE = native.EXIT_BROKEN_PIPE
NULL_DEVICE = native.NULL_DEVICE
bytes_read = native.bytes_read
is_broken_pipe = native.is_broken_pipe
on_terminate = native.on_terminate
resident_bytes = native.resident_bytes
take = native.take
