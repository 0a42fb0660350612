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
