/* Two calls of macOS's libproc, for Linux. The structures have the fields of XNU's bsd/sys/resource.h and
 * bsd/sys/proc_info.h, so that the C compiler lays them out. The test sets the figures. */
#include <stdint.h>
#include <string.h>

struct rusage_info_v4 {
    uint8_t ri_uuid[16];
    uint64_t ri_user_time, ri_system_time, ri_pkg_idle_wkups, ri_interrupt_wkups, ri_pageins, ri_wired_size,
        ri_resident_size, ri_phys_footprint, ri_proc_start_abstime, ri_proc_exit_abstime, ri_child_user_time,
        ri_child_system_time, ri_child_pkg_idle_wkups, ri_child_interrupt_wkups, ri_child_pageins,
        ri_child_elapsed_abstime, ri_diskio_bytesread, ri_diskio_byteswritten, ri_cpu_time_qos_default,
        ri_cpu_time_qos_maintenance, ri_cpu_time_qos_background, ri_cpu_time_qos_utility,
        ri_cpu_time_qos_legacy, ri_cpu_time_qos_user_initiated, ri_cpu_time_qos_user_interactive,
        ri_billed_system_time, ri_serviced_system_time, ri_logical_writes, ri_lifetime_max_phys_footprint,
        ri_instructions, ri_cycles, ri_billed_energy, ri_serviced_energy, ri_interval_max_phys_footprint,
        ri_runnable_time;
};

struct proc_regioninfo {
    uint32_t pri_protection, pri_max_protection, pri_inheritance, pri_flags;
    uint64_t pri_offset;
    uint32_t pri_behavior, pri_user_wired_count, pri_user_tag, pri_pages_resident,
        pri_pages_shared_now_private, pri_pages_swapped_out, pri_pages_dirtied, pri_ref_count,
        pri_shadow_depth, pri_share_mode, pri_private_pages_resident, pri_shared_pages_resident, pri_obj_id,
        pri_depth;
    uint64_t pri_address, pri_size;
};

struct vinfo_stat {
    uint32_t vst_dev;
    uint16_t vst_mode, vst_nlink;
    uint64_t vst_ino;
    uint32_t vst_uid, vst_gid;
    int64_t vst_atime, vst_atimensec, vst_mtime, vst_mtimensec, vst_ctime, vst_ctimensec, vst_birthtime,
        vst_birthtimensec, vst_size, vst_blocks;
    int32_t vst_blksize;
    uint32_t vst_flags, vst_gen, vst_rdev;
    int64_t vst_qspare[2];
};

struct vnode_info {
    struct vinfo_stat vi_stat;
    int vi_type, vi_pad;
    int32_t vi_fsid[2];
};

struct proc_regionwithpathinfo {
    struct proc_regioninfo prp_prinfo;
    struct { struct vnode_info vip_vi; char vip_path[1024]; } prp_vip;
};

const uint64_t usage_size = sizeof(struct rusage_info_v4);
uint64_t own_pid, footprint, highest_footprint, others_footprint; /* Zero makes the call fail. */
uint64_t file_address, file_size; /* The one mapped file. Right after it is anonymous memory. */

int proc_pid_rusage(int pid, int flavor, struct rusage_info_v4 *usage) {
    uint64_t nbytes = pid == own_pid ? footprint : others_footprint;
    if (flavor != 4 || !nbytes) return -1;
    memset(usage, 0x7f, sizeof *usage);
    usage->ri_phys_footprint = nbytes;
    usage->ri_lifetime_max_phys_footprint = highest_footprint;
    return 0;
}

/* As in XNU, an address in no region gets the next region. */
int proc_pidinfo(int pid, int flavor, uint64_t address, struct proc_regionwithpathinfo *region, int size) {
    if (pid != own_pid || flavor != 8 || size < sizeof *region || !file_size) return 0;
    int is_file = address < file_address + file_size;
    memset(region, 0x7f, sizeof *region);
    region->prp_prinfo.pri_address = is_file ? file_address : file_address + file_size;
    region->prp_prinfo.pri_size = is_file ? file_size : UINT64_MAX / 2;
    region->prp_vip.vip_vi.vi_type = is_file;
    return sizeof *region;
}
