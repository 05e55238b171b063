//! The memory that this process can really get. It is known only on Linux.

use std::fs::read_to_string;
use std::path::Path;

/// Where one version of cgroups keeps its memory figures.
struct CgroupLayout {
    /// The controller as `/proc/self/cgroup` names it. It is also the folder under `/sys/fs/cgroup`.
    controller: &'static str,
    limits: &'static [&'static str],
    usage: &'static str,
    /// These lines of `memory.stat` count cached files, which the system gives up when memory is needed.
    reclaimable: [&'static str; 2],
}

const CGROUP_LAYOUTS: [CgroupLayout; 2] = [
    CgroupLayout {
        controller: "",
        limits: &["memory.max", "memory.high"],
        usage: "memory.current",
        reclaimable: ["active_file", "inactive_file"],
    },
    CgroupLayout {
        controller: "memory",
        limits: &["memory.limit_in_bytes"],
        usage: "memory.usage_in_bytes",
        reclaimable: ["total_active_file", "total_inactive_file"],
    },
];

/// The bytes that could be had without swapping, within the limits of a container or a batch job.
pub(crate) fn available_bytes() -> Option<usize> {
    available_under(Path::new("/"))
}

fn available_under(root: &Path) -> Option<usize> {
    let machine = figure(&read_to_string(root.join("proc/meminfo")).ok()?, "MemAvailable:")?.checked_mul(1024)?;
    let memberships = read_to_string(root.join("proc/self/cgroup")).unwrap_or_default();
    let left_in = |layout: &CgroupLayout| {
        let group = memberships.lines().find_map(|line| {
            let (controllers, group) = line.split_once(':')?.1.split_once(':')?;
            controllers.split(',').any(|name| name == layout.controller).then_some(group.trim_start_matches('/'))
        })?;
        // A limit on any enclosing group binds too, and a container sees its own group as the outermost.
        let mount = root.join("sys/fs/cgroup").join(layout.controller);
        Path::new(group).ancestors().filter_map(|group| layout.left(&mount.join(group))).min()
    };
    CGROUP_LAYOUTS.iter().filter_map(left_in).chain([machine]).min()
}

impl CgroupLayout {
    /// The bytes that a group may still take, or `None` if it has no limit.
    fn left(&self, group: &Path) -> Option<usize> {
        let number = |name: &str| read_to_string(group.join(name)).ok()?.trim().parse::<usize>().ok();
        let limit = self.limits.iter().filter_map(|name| number(name)).min()?;
        let statistics = read_to_string(group.join("memory.stat")).unwrap_or_default();
        let reclaimable: usize = self.reclaimable.iter().filter_map(|name| figure(&statistics, name)).sum();
        Some(limit.saturating_sub(number(self.usage).unwrap_or(0).saturating_sub(reclaimable)))
    }
}

/// The number on the line of `report` that begins with the word `name`.
fn figure(report: &str, name: &str) -> Option<usize> {
    report.lines().find_map(|line| line.strip_prefix(name)?.strip_prefix(' ')?.split_whitespace().next()?.parse().ok())
}

#[cfg(test)]
mod tests {
    use super::*;

    fn available_with(files: &[(&str, &str)]) -> Option<usize> {
        let root = tempfile::tempdir().unwrap();
        for (name, text) in [("proc/meminfo", "MemFree: 1 kB\nMemAvailable:   1000 kB\n")].iter().chain(files) {
            let path = root.path().join(name);
            std::fs::create_dir_all(path.parent().unwrap()).unwrap();
            std::fs::write(path, text).unwrap();
        }
        available_under(root.path())
    }

    #[test]
    fn the_tightest_limit_counts_and_cached_files_do_not() {
        assert_eq!(available_with(&[]), Some(1_024_000));
        let batch_job = [
            ("proc/self/cgroup", "0::/job/step\n"),
            ("sys/fs/cgroup/job/step/memory.max", "max\n"),
            ("sys/fs/cgroup/job/memory.max", "9000\n"),
            ("sys/fs/cgroup/job/memory.current", "5000\n"),
            ("sys/fs/cgroup/job/memory.stat", "anon 2000\ninactive_file 1000\nactive_file 2000\n"),
        ];
        assert_eq!(available_with(&batch_job), Some(7000));
        let old_container = [
            ("proc/self/cgroup", "5:cpu,cpuacct:/docker/a\n4:memory:/docker/a\n"),
            ("sys/fs/cgroup/memory/memory.limit_in_bytes", "4000\n"),
            ("sys/fs/cgroup/memory/memory.usage_in_bytes", "1500\n"),
            ("sys/fs/cgroup/memory/memory.stat", "inactive_file 1\ntotal_inactive_file 500\n"),
        ];
        assert_eq!(available_with(&old_container), Some(3000));
        let roomy = [("proc/self/cgroup", "0::/\n"), ("sys/fs/cgroup/memory.max", "99999999\n")];
        assert_eq!(available_with(&roomy), Some(1_024_000));
    }
}
