//! The kernel's functions that the scheduler calls. `agent/src/kernel/loader/kfuncs.rs` says which
//! of the kernel's names and signatures will do for each.
//!
//! Tasks are passed as the numbers that the kernel gave. The verifier knows them for pointers.

/// `struct bpf_iter_scx_dsq`.
pub type Cursor = core::mem::MaybeUninit<[u64; 6]>;

/// `SCX_KICK_IDLE`.
pub const IF_IDLE: u64 = 1;
/// `SCX_KICK_PREEMPT`.
pub const PREEMPT: u64 = 2;

unsafe extern "C" {
    pub fn create_queue(queue: u64, node: i32) -> i32;
    pub fn queue_length(queue: u64) -> i32;
    pub fn insert(task: u64, queue: u64, slice: u64, flags: u64);
    pub fn insert_by_vtime(task: u64, queue: u64, slice: u64, vtime: u64, flags: u64);
    pub fn move_to_local(queue: u64, flags: u64) -> u8;
    pub fn requeue_local();
    pub fn kick_cpu(cpu: u32, flags: u64);
    pub fn task_cpu(task: u64) -> u32;
    pub fn cursor_open(cursor: *mut Cursor, queue: u64, flags: u64);
    pub fn cursor_next(cursor: *mut Cursor) -> u64;
    pub fn cursor_close(cursor: *mut Cursor);
    pub fn cursor_set_vtime(cursor: *mut Cursor, vtime: u64);
    pub fn cursor_move(cursor: *mut Cursor, task: u64, queue: u64, flags: u64);
    pub fn cursor_move_by_vtime(cursor: *mut Cursor, task: u64, queue: u64, flags: u64);
}
