//! What the agent tells the kernel programs before it loads them.
//!
//! Rust emits no CO-RE relocations, so the offsets of kernel fields come from the running
//! kernel's BTF. The verifier sees these values as constants.

use crate::units::{Nanos, Pid};
use bytemuck::{Pod, Zeroable};

macro_rules! offsets {
    ($name:ident: $($field:ident = $structure:literal . $($member:literal)|+;)*) => {
        /// Byte offsets of kernel fields.
        #[derive(Clone, Copy, Debug, Pod, Zeroable)]
        #[repr(C)]
        pub struct $name {
            $(#[doc = concat!("In `", $structure, "`:", $(" `", $member, "`"),+)] pub $field: u32,)*
        }

        impl $name {
            /// Fills in each offset from `find`, which gets the name of a structure and the names
            /// that the member has had.
            pub fn resolve<E>(find: impl Fn(&str, &[&str]) -> Result<u32, E>) -> Result<Self, E> {
                Ok(Self { $($field: find($structure, &[$($member),+])?,)* })
            }
        }
    };
}

offsets! {
    Offsets:
    task_state = "task_struct"."__state" | "state";
    task_flags = "task_struct"."flags";
    task_stack = "task_struct"."stack";
    task_pid = "task_struct"."pid";
    task_tgid = "task_struct"."tgid";
    task_start_time = "task_struct"."start_time";
    task_comm = "task_struct"."comm";
    task_real_parent = "task_struct"."real_parent";
    task_group_leader = "task_struct"."group_leader";
    task_thread_pid = "task_struct"."thread_pid";
    task_signal = "task_struct"."signal";
    task_se = "task_struct"."se";
    se_runtime = "sched_entity"."sum_exec_runtime";
    task_mm = "task_struct"."mm";
    signal_live = "signal_struct"."live";
    pid_level = "pid"."level";
    pid_numbers = "pid"."numbers";
    upid_ns = "upid"."ns";
    pid_namespace_ns = "pid_namespace"."ns";
    ns_inum = "ns_common"."inum";
    vma_start = "vm_area_struct"."vm_start";
    vma_end = "vm_area_struct"."vm_end";
    vma_flags = "vm_area_struct"."vm_flags" | "flags";
    vma_file = "vm_area_struct"."vm_file";
    file_inode = "file"."f_inode";
    inode_number = "inode"."i_ino";
    inode_size = "inode"."i_size";
    inode_ctime = "inode"."i_ctime_sec" | "__i_ctime" | "i_ctime";
    inode_sb = "inode"."i_sb";
    sb_dev = "super_block"."s_dev";
}

/// The kernel programs' read-only configuration.
#[derive(Clone, Copy, Debug, Pod, Zeroable)]
#[repr(C)]
pub struct Settings {
    /// Where the kernel keeps things.
    pub offsets: Offsets,
    /// The inode number of the agent's pid namespace. Processes outside it are ignored.
    pub pid_namespace: u32,
    /// Only this process and its descendants are looked at; zero means all.
    pub tree_root: Pid,
    /// Not zero if the kernel has `bpf_task_pt_regs`.
    pub has_task_regs: u32,
    /// The offset of `mm_mt.ma_root` in `mm_struct`; zero before Linux 6.1.
    pub maple_root: u32,
    /// The agent itself.
    pub agent: Pid,
}

offsets! {
    SchedulerOffsets:
    task_scx = "task_struct"."scx";
    task_prio = "task_struct"."prio";
    task_cpus = "task_struct"."cpus_ptr";
    scx_weight = "sched_ext_entity"."weight";
    scx_slice = "sched_ext_entity"."slice";
    scx_vtime = "sched_ext_entity"."dsq_vtime";
    exit_kind = "scx_exit_info"."kind";
    exit_code = "scx_exit_info"."exit_code";
    exit_reason = "scx_exit_info"."reason";
    exit_message = "scx_exit_info"."msg";
}

offsets! {
    FileOffsets:
    task_files = "task_struct"."files";
    task_fs = "task_struct"."fs";
    fs_directory = "fs_struct"."pwd";
    files_table = "files_struct"."fdt";
    table_size = "fdtable"."max_fds";
    table_files = "fdtable"."fd";
    file_path = "file"."f_path";
    file_position = "file"."f_pos";
    file_mode = "file"."f_mode";
    inode_mode = "inode"."i_mode";
    sb_magic = "super_block"."s_magic";
    dentry_name = "dentry"."d_name";
    dentry_inode = "dentry"."d_inode";
    dentry_parent = "dentry"."d_parent";
    mount_mnt = "mount"."mnt";
    mount_parent = "mount"."mnt_parent";
    mount_mountpoint = "mount"."mnt_mountpoint";
    vfsmount_root = "vfsmount"."mnt_root";
}

/// What the scheduler needs beside the [`Settings`].
#[derive(Clone, Copy, Debug, Pod, Zeroable)]
#[repr(C)]
pub struct SchedulerSettings {
    /// Where the kernel keeps things.
    pub offsets: SchedulerOffsets,
    /// One more than the highest number that a CPU can have.
    pub cpus: u32,
    /// Not zero if the kernel keeps a share of each CPU for `sched_ext` from real-time tasks.
    pub has_server: u32,
}

/// How one CPU is sampled.
#[derive(Clone, Copy, Debug, Default, Pod, Zeroable)]
#[repr(C)]
pub struct Sampling {
    /// The mean time between samples; zero when the sampler is off.
    pub period: Nanos,
}
