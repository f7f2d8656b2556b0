//! The C library's allocator.

/// Keeps small allocations on few pages that stay mapped, and returns large ones to the kernel when freed.
pub fn tune_allocator() {
    let settings =
        [(libc::M_ARENA_MAX, 1), (libc::M_MMAP_THRESHOLD, 256 << 10), (libc::M_TRIM_THRESHOLD, 1 << 20)];
    for (setting, value) in settings {
        // SAFETY: `mallopt` takes two integers, and no other thread exists yet.
        unsafe { libc::mallopt(setting, value) };
    }
}
