//! Variables, and the real-time runner.

use std::alloc::{GlobalAlloc, Layout, System};
use std::cell::Cell;

use tensorkiln::*;

use crate::{failure, floats, vector};

thread_local!(static ALLOCATOR_CALLS: Cell<usize> = const { Cell::new(0) });

struct Counting;

#[allow(unsafe_code)]
// SAFETY: it passes each request on to the system's allocator.
unsafe impl GlobalAlloc for Counting {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        ALLOCATOR_CALLS.set(ALLOCATOR_CALLS.get() + 1);
        // SAFETY: the caller keeps this method's contract.
        unsafe { System.alloc(layout) }
    }

    unsafe fn dealloc(&self, memory: *mut u8, layout: Layout) {
        ALLOCATOR_CALLS.set(ALLOCATOR_CALLS.get() + 1);
        // SAFETY: the caller keeps this method's contract.
        unsafe { System.dealloc(memory, layout) }
    }
}

#[global_allocator]
static ALLOCATOR: Counting = Counting;

#[test]
fn a_variable_is_updated_in_place_and_earlier_values_stay() -> Result<()> {
    let total = Variable::new("total", vector(&[0.0; 1000]));
    let shared = total.clone();
    let add = jit(move |x: &Tensor| shared.set(shared.get() + x));
    let address = || total.get().as_slice::<f32>().map(<[f32]>::as_ptr);
    add.call(&vector(&[1.0]))?;
    let first = address()?;
    add.call(&vector(&[1.0]))?;
    assert_eq!(address()?, first);
    let earlier = total.get();
    add.call(&vector(&[1.0]))?;
    assert_eq!((floats(&earlier)[999], floats(&total.get())[999]), (2.0, 3.0));
    assert!(failure(total.try_set(vector(&[1.0]))).contains("it is f32[1000], not f32[1]"));
    Ok(())
}

#[test]
fn a_call_that_fails_leaves_the_state_unchanged() -> Result<()> {
    let total = Variable::new("total", vector(&[1.0, 2.0]));
    let shared = total.clone();
    let f = jit(move |index: &Tensor| {
        shared.set(shared.get() * 2);
        shared.get().take(0, index)
    });
    assert_eq!(floats(&f.call(&Tensor::scalar(1i64))?), [4.0]);
    assert!(failure(f.call(&Tensor::scalar(2i64))).contains("take at"));
    assert_eq!(floats(&total.get()), [2.0, 4.0]);
    Ok(())
}

#[test]
fn concurrent_calls_lose_no_update() -> Result<()> {
    let [a, b] = ["a", "b"].map(|name| Variable::new(name, Tensor::scalar(0i64)));
    let function = |first: &Variable, second: &Variable, is_eager: bool| {
        let (first, second) = (first.clone(), second.clone());
        try_jit(move |step: &Tensor| {
            first.set(first.get() + step);
            second.set(second.get() + if is_eager { step.item::<i64>()? } else { 1 });
            Ok(())
        })
    };
    let functions = [function(&a, &b, false), function(&b, &a, false), function(&a, &b, true)];
    std::thread::scope(|scope| {
        for f in functions.iter().cycle().take(6) {
            scope.spawn(|| (0..100).for_each(|_| f.call(&Tensor::scalar(1i64)).unwrap()));
        }
    });
    assert_eq!((a.get().item::<i64>()?, b.get().item::<i64>()?), (600, 600));
    Ok(())
}

/// A recurrent cell over a symbolic number of frames, with its hidden value tied as state.
fn cell() -> Result<CompiledFunction> {
    let weights = Tensor::normal(&[64, 64], 1) / 8;
    let step = move |(x, hidden): &(Tensor, Tensor)| {
        let next = (x.matmul(&weights).softmax(-1).sum(0) + hidden).tanh();
        (next.sum_all(), next)
    };
    let (step, zeros) =
        (jit_with(step, Options::new().symbolic("0", 0, "frames")), vector(&[0.0; 64]));
    step.call(&(Tensor::normal(&[2, 64], 2), zeros.clone()))?;
    CompiledFunction::from_graph(step.take_graph()?.tie_state("1", "1", &zeros)?)
}

#[test]
fn a_runner_allocates_nothing_from_its_first_call_on() -> Result<()> {
    let (f, x) = (cell()?, Tensor::normal(&[500, 64], 3));
    let (mut runner, inputs) = (f.runner(&[("frames", 500)])?, [x.view()?]);
    let mut sums = [[0.0f32]; 4];
    let before = ALLOCATOR_CALLS.get();
    for (round, sum) in sums.iter_mut().enumerate() {
        if round == 3 {
            runner.reset();
        }
        runner.run(&inputs, &mut [OutputBuffer::new(sum)])?;
    }
    assert_eq!(ALLOCATOR_CALLS.get(), before);
    for sum in &sums[..3] {
        assert_eq!(floats(&f.call_views(&inputs)?[0]), sum);
    }
    f.reset()?;
    assert!(
        sums[3] == sums[0] && sums[1] != sums[0] && floats(&f.call_views(&inputs)?[0]) == sums[0]
    );
    Ok(())
}

/// The kernel ends a thread in strict mode at any system call but reading, writing and leaving.
#[cfg(target_os = "linux")]
#[allow(unsafe_code)]
#[test]
fn a_runner_makes_no_system_call_and_no_page_fault() -> Result<()> {
    use std::sync::atomic::{AtomicBool, Ordering};
    static RAN: AtomicBool = AtomicBool::new(false);

    let (f, x) = (cell()?, Tensor::normal(&[5000, 64], 3));
    let (mut runner, mut sum) = (f.runner(&[("frames", 5000)])?, [0.0f32]);
    let faults = || {
        // SAFETY: the struct is plain numbers, and the call only fills it.
        let usage = unsafe {
            let mut usage: libc::rusage = std::mem::zeroed();
            libc::getrusage(libc::RUSAGE_THREAD, &mut usage);
            usage
        };
        usage.ru_minflt + usage.ru_majflt
    };
    let (inputs, before) = ([x.view()?], faults());
    runner.run(&inputs, &mut [OutputBuffer::new(&mut sum)])?;
    // The arena alone has over 300 pages. A few may go to this function's own code and stack.
    assert!(faults() - before <= 4, "{} page faults", faults() - before);

    let thread = std::thread::spawn(move || {
        let inputs = [x.view().unwrap()];
        // SAFETY: this only restricts the calling thread. An emulator may refuse it.
        unsafe { libc::prctl(libc::PR_SET_SECCOMP, libc::SECCOMP_MODE_STRICT) };
        runner.reset();
        let outcome = runner.run(&inputs, &mut [OutputBuffer::new(&mut sum)]);
        RAN.store(outcome.is_ok(), Ordering::SeqCst);
        // SAFETY: the thread holds no lock, and leaks what it owns.
        unsafe { libc::syscall(libc::SYS_exit, 0) };
    });
    let thread = std::os::unix::thread::JoinHandleExt::into_pthread_t(thread);
    // SAFETY: the thread is joined once.
    unsafe { libc::pthread_join(thread, std::ptr::null_mut()) };
    assert!(RAN.load(Ordering::SeqCst));
    Ok(())
}

#[test]
fn a_runner_refuses_what_it_cannot_promise() -> Result<()> {
    let f = cell()?;
    assert!(failure(f.runner(&[])).contains("frames"));
    let (mut runner, x) = (f.runner(&[("frames", 3)])?, Tensor::normal(&[4, 64], 3));
    assert!(
        failure(runner.run(&[x.view()?], &mut [OutputBuffer::new(&mut [0.0f32])]))
            .contains("made for f32[3, 64]")
    );

    let runner_of = |f: CompiledFunction<Tensor, Tensor>| {
        f.call(&Tensor::scalar(2i64))?;
        CompiledFunction::from_graph(f.take_graph()?)?.runner(&[])
    };
    let sums = |bound: Option<Dim>| {
        jit(move |n: &Tensor| Tensor::arange(n.to_dim(bound.clone())).cumsum(0).sort(0).sum_all())
    };
    assert!(failure(runner_of(sums(None))).contains("no bound"));
    runner_of(sums(Some(100.into())))?;
    let echo = EnvFunc::define("state.echo", |args| Ok(args[0].clone()));
    let echo = echo.results(|args| Ok(vec![TensorType::try_from(&args[0])?])).register()?;
    assert!(
        failure(runner_of(jit(move |x: &Tensor| echo.apply(&[x.into()])))).contains("state.echo")
    );
    Ok(())
}
