//! What a long-lived process relies on. Each test measures the whole process, so it runs in one
//! of its own.

#![cfg(target_os = "linux")]

use std::process::Command;
use std::time::Duration;
use std::{env, fs, thread};

use tensorkiln_driver::{Backend, compile};

use crate::backends;
use crate::models::*;

/// Whether this is the test's own process. If not, it has now run there.
fn alone(test: &str) -> bool {
    const MARK: &str = "TENSORKILN_TEST_ALONE";
    if env::var_os(MARK).is_some() {
        return true;
    }
    let mut command = Command::new(env::current_exe().unwrap());
    let ran =
        command.args(["--exact", &format!("lifetimes::{test}")]).env(MARK, "1").output().unwrap();
    let said = String::from_utf8_lossy(&ran.stdout);
    assert!(ran.status.success() && said.contains("1 passed"), "{}: {said}", ran.status);
    false
}

fn maps() -> String {
    fs::read_to_string("/proc/self/maps").unwrap()
}

/// Without the pages of files, such as LLVM's own code, which come and go with the page cache.
fn resident_bytes() -> usize {
    let counts = fs::read_to_string("/proc/self/statm").unwrap();
    let pages: Vec<usize> = counts.split_whitespace().map(|count| count.parse().unwrap()).collect();
    4096 * (pages[1] - pages[2])
}

#[test]
fn dropped_code_is_given_back_and_never_writable() {
    if !alone("dropped_code_is_given_back_and_never_writable") {
        return;
    }
    let rounds = env::var("TENSORKILN_TEST_ROUNDS").map_or(150, |rounds| rounds.parse().unwrap());
    for backend in backends() {
        let round = |number: usize| {
            let compiled = compile(&scale(number as f64), &options(backend, 1)).unwrap();
            let result = compiled.call(&[pattern(&[1], 5)]).unwrap();
            assert_eq!(contents(&result)[0].1, [number as f32]);
            compiled
        };
        (0..20).for_each(|number| drop(round(number)));
        let before = (maps().lines().count(), resident_bytes());
        (0..rounds).for_each(|number| drop(round(number)));
        let after = (maps().lines().count(), resident_bytes());
        // A leak would be at least a page and a mapping in each round.
        assert!(
            after.0 < before.0 + 10 && after.1 < before.1 + (512 << 10),
            "{before:?} {after:?}"
        );
        let _alive = round(3);
        assert!(!maps().contains(" rwx"));
    }
}

#[test]
fn idle_workers_sleep_and_a_forked_child_has_its_own() {
    if !alone("idle_workers_sleep_and_a_forked_child_has_its_own") {
        return;
    }
    let (compiled, inputs) =
        (compile(&dense(0), &options(Backend::Cranelift, 3)).unwrap(), dense_inputs(300));
    let wanted = contents(&compiled.call(&inputs).unwrap());
    let workers = || -> Vec<bool> {
        let tasks = fs::read_dir("/proc/self/task").unwrap();
        let states =
            tasks.map(|task| fs::read_to_string(task.unwrap().path().join("stat")).unwrap());
        states
            .filter(|state| state.contains("(tensorkiln-"))
            .map(|state| state.contains(") S "))
            .collect()
    };
    let both_sleep = || {
        (0..2000).any(|_| {
            thread::sleep(Duration::from_millis(10));
            workers() == [true; 2]
        })
    };
    assert!(both_sleep(), "{:?}", workers());
    // SAFETY: the child only computes, and leaves without running the parent's handlers.
    unsafe {
        let (child, mut status) = (libc::fork(), -1);
        if child == 0 {
            libc::alarm(120);
            let same = compiled.call(&inputs).is_ok_and(|outputs| contents(&outputs) == wanted);
            libc::_exit(i32::from(!(same && both_sleep())));
        }
        libc::waitpid(child, &mut status, 0);
        assert_eq!(status, 0);
    }
}

/// Each item waits for all, so both callers must have had a worker at once.
#[test]
fn a_second_caller_gets_workers() {
    if !alone("a_second_caller_gets_workers") {
        return;
    }
    let all = std::sync::Barrier::new(4);
    let call = || tensorkiln_driver::runtime::pool::map(4, vec![(); 2], |()| all.wait()).len();
    let done = thread::scope(|scope| [(); 2].map(|()| scope.spawn(call)).map(|it| it.join()));
    assert!(done.into_iter().all(|count| count.is_ok_and(|count| count == 2)));
}

#[test]
fn a_forked_child_counts_its_own_cores() {
    use tensorkiln_driver::runtime::pool::default_threads;
    if !alone("a_forked_child_counts_its_own_cores") {
        return;
    }
    let before = default_threads();
    assert!(holds_in_a_child(|| {
        // SAFETY: a set is plain bits, and the call reads no more than its size.
        let is_confined = unsafe {
            let mut set: libc::cpu_set_t = std::mem::zeroed();
            libc::CPU_SET(libc::sched_getcpu() as usize, &mut set);
            libc::sched_setaffinity(0, size_of_val(&set), &set) == 0
        };
        is_confined && default_threads() == 1
    }));
    assert_eq!(default_threads(), before);
}

/// Runs `work` in a child of `fork`, and gives whether it ended by itself and held.
fn holds_in_a_child(work: impl FnOnce() -> bool) -> bool {
    // SAFETY: the child leaves without running the parent's handlers.
    unsafe {
        let (child, mut status) = (libc::fork(), -1);
        if child == 0 {
            libc::alarm(300);
            let held = std::panic::catch_unwind(std::panic::AssertUnwindSafe(work));
            libc::_exit(i32::from(held.ok() != Some(true)));
        }
        libc::waitpid(child, &mut status, 0);
        status == 0
    }
}

#[test]
#[cfg(feature = "llvm")]
fn tiering_survives_a_fork_and_leaves_no_thread() {
    if !alone("tiering_survives_a_fork_and_leaves_no_thread") {
        return;
    }
    let (graph, inputs) = (dense(0), dense_inputs(7));
    let (start, wanted) =
        (|| compile(&graph, &options(Backend::Tiered, 1)).unwrap(), expected(&graph, &inputs));
    let functions = [start(), start(), start()];
    assert!(holds_in_a_child(|| {
        let upgraded = |compiled: &tensorkiln_driver::Compiled| {
            compiled.wait().is_ok()
                && compiled.backend() == Backend::Llvm
                && contents(&compiled.call(&inputs).unwrap()) == wanted
        };
        upgraded(&functions[2]) && upgraded(&start())
    }));
    drop((functions, start()));
    // A thread that has been joined may be listed for a moment more, but it has no memory.
    for task in fs::read_dir("/proc/self/task").unwrap() {
        let status = fs::read_to_string(task.unwrap().path().join("status")).unwrap_or_default();
        assert!(!(status.contains("tensorkiln-llvm") && status.contains("VmSize")), "{status}");
    }
}

#[test]
fn a_ban_on_executable_memory_is_an_error() {
    if !alone("a_ban_on_executable_memory_is_an_error") {
        return;
    }
    const PR_SET_MDWE: libc::c_int = 65;
    // SAFETY: it only takes a right from this process.
    if unsafe { libc::prctl(PR_SET_MDWE, 1_u64, 0_u64, 0_u64, 0_u64) } != 0 {
        return eprintln!("skipped: this kernel has no PR_SET_MDWE");
    }
    for backend in backends() {
        let error = compile(&scale(2.0), &options(backend, 1)).map(drop).unwrap_err().to_string();
        assert!(error.contains("code") && error.contains("denied"), "{error}");
    }
}

#[test]
fn too_little_memory_to_compile_is_an_error() {
    // An emulator does not pass the limit on.
    if !crate::fences() || !alone("too_little_memory_to_compile_is_an_error") {
        return;
    }
    let graph = dense(0);
    assert!(holds_in_a_child(|| {
        let counts = fs::read_to_string("/proc/self/statm").unwrap();
        let mapped = 4096 * counts.split(' ').next().unwrap().parse::<u64>().unwrap();
        let limit = libc::rlimit { rlim_cur: mapped, rlim_max: mapped };
        // SAFETY: it only limits this child.
        unsafe { libc::setrlimit(libc::RLIMIT_AS, &limit) };
        let refusal = compile(&graph, &options(Backend::Cranelift, 1)).err();
        refusal.is_some_and(|error| error.to_string().contains("not enough memory to compile"))
    }));
}
