//! How many threads are worth having.
//!
//! Two threads on one core share the units that kernels are bound by, and a kernel ends only when its
//! slowest thread does. So cores are counted, and the fast ones first. No thread is pinned:
//! schedulers put a busy thread on a fast, idle core.

/// Slower cores are left out unless the faster ones are under this fraction of all.
#[cfg(any(target_os = "linux", target_os = "macos", test))]
const FEWEST_FAST: usize = 3;

pub fn count() -> usize {
    // This also knows of a container's quota.
    let allowed = std::thread::available_parallelism().map_or(1, usize::from);
    if allowed == 1 { 1 } else { physical().unwrap_or(allowed).min(allowed) }
}

/// Of cores with these speeds, how many to use. Speeds within a fifth of each other are one kind.
#[cfg(any(target_os = "linux", target_os = "macos", test))]
fn fast(mut speeds: Vec<usize>) -> Option<usize> {
    speeds.sort_unstable_by(|a, b| b.cmp(a));
    let slowest_needed = *speeds.get(speeds.len().div_ceil(FEWEST_FAST).checked_sub(1)?)?;
    Some(speeds.iter().filter(|&&speed| 5 * speed >= 4 * slowest_needed).count())
}

#[cfg(target_os = "linux")]
fn physical() -> Option<usize> {
    // SAFETY: a set is plain bits, and the call writes no more than its size.
    let allowed = unsafe {
        let mut set: libc::cpu_set_t = std::mem::zeroed();
        (libc::sched_getaffinity(0, size_of_val(&set), &mut set) == 0).then_some(())?;
        Vec::from_iter((0..8 * size_of_val(&set)).filter(|&cpu| libc::CPU_ISSET(cpu, &set)))
    };
    from_sysfs(&allowed, &|path| std::fs::read_to_string(format!("/sys/devices/{path}")).ok())
}

/// Counts among the `allowed` processors, with `read` giving a file under `/sys/devices`.
#[cfg(any(target_os = "linux", test))]
fn from_sysfs(allowed: &[usize], read: &dyn Fn(&str) -> Option<String>) -> Option<usize> {
    let list = |path: &str| -> Option<Vec<usize>> {
        let mut cpus = Vec::new();
        for range in read(path)?.trim().split(',') {
            let (first, last) = range.split_once('-').unwrap_or((range, range));
            cpus.extend(first.parse::<usize>().ok()?..=last.parse().ok()?);
        }
        Some(cpus)
    };
    let has_siblings = read("system/cpu/smt/active").is_none_or(|active| active.trim() != "0");
    // Intel's efficiency cores, which most kernels give the same capacity as the others.
    let atoms = list("cpu_atom/cpus").unwrap_or_default();
    let (mut seen, mut speeds) = (Vec::new(), Vec::new());
    for cpu in allowed {
        if seen.contains(cpu) {
            continue;
        }
        if has_siblings {
            seen.extend(list(&format!("system/cpu/cpu{cpu}/topology/thread_siblings_list"))?);
        }
        let capacity = read(&format!("system/cpu/cpu{cpu}/cpu_capacity"));
        let capacity = capacity.and_then(|text| text.trim().parse().ok()).unwrap_or(1024);
        speeds.push(if atoms.contains(cpu) { capacity / 2 } else { capacity });
    }
    fast(speeds)
}

#[cfg(target_os = "macos")]
fn physical() -> Option<usize> {
    let number = |name: &std::ffi::CStr| {
        let (mut value, mut size, none) = (0_u32, size_of::<u32>(), std::ptr::null_mut());
        // SAFETY: the call writes at most `size` bytes to `value`.
        let status = unsafe {
            libc::sysctlbyname(name.as_ptr(), (&raw mut value).cast(), &mut size, none, 0)
        };
        (status == 0).then_some(value as usize)
    };
    let all = number(c"hw.physicalcpu")?;
    let fastest = number(c"hw.perflevel0.physicalcpu").unwrap_or(all);
    fast((0..all).map(|core| if core < fastest { 2 } else { 1 }).collect())
}

#[cfg(not(any(target_os = "linux", target_os = "macos")))]
fn physical() -> Option<usize> {
    Some(num_cpus::get_physical())
}

#[cfg(test)]
mod tests {
    use super::*;

    /// A machine whose first `paired` processors are siblings two by two.
    fn count(allowed: &[usize], paired: usize, atoms: &str, capacities: &[usize]) -> Option<usize> {
        from_sysfs(allowed, &|path| {
            let cpu = path.strip_prefix("system/cpu/cpu").and_then(|rest| rest.split_once('/'));
            match cpu.map(|(number, file)| (number.parse::<usize>().unwrap(), file)) {
                Some((cpu, "cpu_capacity")) => capacities.get(cpu).map(|it| format!("{it}\n")),
                Some((cpu, _)) if cpu < paired => Some(format!("{}-{}\n", cpu & !1, cpu | 1)),
                Some((cpu, _)) => Some(format!("{cpu}\n")),
                None if path == "cpu_atom/cpus" => (!atoms.is_empty()).then(|| atoms.to_owned()),
                None => Some(format!("{}\n", paired.min(1))),
            }
        })
    }

    #[test]
    fn the_fast_physical_cores_are_counted() {
        let first = |count| Vec::from_iter(0..count);
        assert_eq!(count(&first(32), 32, "", &[]), Some(16));
        assert_eq!(count(&[0, 1, 2, 4, 7], 32, "", &[]), Some(4));
        assert_eq!(count(&first(32), 16, "16-23,24-31\n", &[]), Some(8));
        // Two fast cores beside eight slow ones are too few, and a process may have only slow ones.
        assert_eq!(count(&first(12), 4, "4-11", &[]), Some(10));
        assert_eq!(count(&[4, 5, 6], 4, "4-11", &[]), Some(3));
        assert_eq!(count(&first(8), 0, "", &[300, 300, 300, 300, 870, 870, 870, 1024]), Some(4));
        assert_eq!(from_sysfs(&first(4), &|_| None), None);
    }
}
