//! `dlb.h` and `dlb_sp.h`, but for lending.

use super::{
    Handle, Out, Text, cpus,
    environment::{self, Environment},
    put,
};
use crate::{
    barrier::Barrier,
    callbacks::Callbacks,
    code::{Answer, Code, guarded},
    drom,
    instance::{self, Instance},
    lock,
    options::Options,
    say, status,
    system::{self, Mask},
    talp::lane,
    warn,
};
use std::{
    ffi::{c_char, c_int},
    io::IsTerminal,
};

/// `DLB_GetVariable` writes at most so many bytes, with the end of the string.
const VALUE_BYTES: usize = 64;

fn set_callback(callbacks: &Callbacks, which: c_int, function: usize, argument: usize) -> Answer {
    // SAFETY: the caller passes a function of the type that `which` stands for.
    unsafe { callbacks.set(which, function, argument) }.map(|()| Code::SUCCESS)
}

fn get_callback(
    callbacks: &Callbacks,
    which: c_int,
    function: Out<usize>,
    argument: Out<usize>,
) -> Answer {
    let [known, its] = callbacks.get(which)?;
    let _ = put(argument, its);
    put(function, known)
}

fn get_variable(options: &Options, variable: Text, value: *mut u8) -> Answer {
    let text = options.get(&variable.get()?)?;
    let bytes = text.as_bytes().iter().take(VALUE_BYTES - 1).chain(&[0]);
    let value = std::ptr::NonNull::new(value).ok_or(Code::UNKNOWN)?;
    // SAFETY: the caller has room for the value.
    bytes.enumerate().for_each(|(at, byte)| unsafe { value.add(at).write(*byte) });
    Ok(Code::SUCCESS)
}

fn print_variables(options: &Options, all: c_int) -> Code {
    say(options.table(all != 0));
    Code::SUCCESS
}

fn live(handle: Handle) -> Result<&'static Instance, Code> {
    handle.ok_or(Code::NO_INIT)?.live()
}

/// Before Init there are no barriers, as if they were turned off.
fn barriers() -> Result<&'static Instance, Code> {
    instance::main().map_err(|_| Code::INCOMPATIBLE)
}

fn barrier(handle: usize) -> Option<Barrier> {
    handle.checked_sub(1)
}

fn unsupported(function: &str) -> Answer {
    warn(format_args!("{function} does nothing in Ballast's library"));
    Err(Code::INCOMPATIBLE)
}

export! {
    fn DLB_Init(threads: c_int, mask: Option<&Mask>, arguments: Text) {
        instance::start_main(threads.try_into().unwrap_or(0), cpus(mask).ok(), &arguments.get().unwrap_or_default())
    }

    fn DLB_Finalize() {
        Ok(instance::end_main())
    }

    fn DLB_Finalize_sp(handle: Handle) {
        Ok(handle.ok_or(Code::NO_INIT)?.end())
    }

    fn DLB_PreInit(mask: Option<&Mask>, environment: Environment) {
        let (cpus, pid, mut environment) = (cpus(mask)?, system::pid(), environment);
        if instance::main().is_ok() {
            return Err(Code::INIT);
        }
        drom::reserve_own(&cpus)?;
        environment::add_arguments(&mut environment, &drom::reservation_arguments(pid, None))?;
        Ok(Code::SUCCESS)
    }

    fn DLB_CallbackSet(which: c_int, function: usize, argument: usize) {
        set_callback(instance::main_callbacks(), which, function, argument)
    }

    fn DLB_CallbackSet_sp(handle: Handle, which: c_int, function: usize, argument: usize) {
        set_callback(live(handle)?.callbacks, which, function, argument)
    }

    fn DLB_CallbackGet(which: c_int, function: Out<usize>, argument: Out<usize>) {
        get_callback(instance::main_callbacks(), which, function, argument)
    }

    fn DLB_CallbackGet_sp(handle: Handle, which: c_int, function: Out<usize>, argument: Out<usize>) {
        get_callback(live(handle)?.callbacks, which, function, argument)
    }

    fn DLB_GetVariable(variable: Text, value: *mut u8) {
        get_variable(&instance::options(), variable, value)
    }

    fn DLB_GetVariable_sp(handle: Handle, variable: Text, value: *mut u8) {
        get_variable(&lock(&live(handle)?.options), variable, value)
    }

    fn DLB_PrintVariables(all: c_int) {
        Ok(print_variables(&instance::options(), all))
    }

    fn DLB_PrintVariables_sp(handle: Handle, all: c_int) {
        Ok(print_variables(&lock(&live(handle)?.options), all))
    }

    fn DLB_PrintShmem(columns: c_int, flags: c_int) {
        let has_colour = flags & 2 != 0 || flags & 1 != 0 && std::io::stderr().is_terminal();
        say(status::describe(usize::try_from(columns).ok().filter(|it| *it > 0).unwrap_or(2), has_colour)?);
        Ok(Code::SUCCESS)
    }

    fn DLB_Barrier() {
        barriers()?.wait(None)
    }

    fn DLB_BarrierAttach() {
        barriers()?.attach(None)
    }

    fn DLB_BarrierDetach() {
        barriers()?.detach(None)
    }

    fn DLB_BarrierNamed(handle: usize) {
        barriers()?.wait(barrier(handle))
    }

    fn DLB_BarrierNamedAttach(handle: usize) {
        barriers()?.attach(barrier(handle))
    }

    fn DLB_BarrierNamedDetach(handle: usize) {
        barriers()?.detach(barrier(handle))
    }

    fn DLB_SetObserverRole(is_observer: u8) {
        lane::with(|thread| thread.is_observer.set(is_observer != 0));
        Ok(Code::SUCCESS)
    }

    fn DLB_GetVersion(major: Out<c_int>, minor: Out<c_int>, patch: Out<c_int>) {
        let _ = [put(major, 3), put(minor, 7), put(patch, 0)];
        Ok(Code::SUCCESS)
    }

    fn DLB_GetGPUAffinity() {
        unsupported("DLB_GetGPUAffinity")
    }

    fn DLB_AutoSizerStart() {
        unsupported("DLB_AutoSizerStart")
    }

    fn DLB_AutoSizerEnd() {
        unsupported("DLB_AutoSizerEnd")
    }
}

export_both! {
    fn DLB_SetVariable / DLB_SetVariable_sp(instance, variable: Text, value: Text) {
        instance.set_variable(&variable.get()?, &value.get()?)
    }

    fn DLB_PollDROM / DLB_PollDROM_sp(instance, count: Out<c_int>, mask: Out<Mask>) {
        let Some(cpus) = instance.poll()? else { return Ok(Code::NO_UPDATE) };
        let _ = [put(count, cpus.len().try_into().unwrap_or(0)), put(mask, system::to_mask(&cpus))];
        Ok(Code::SUCCESS)
    }

    fn DLB_PollDROM_Update / DLB_PollDROM_Update_sp(instance) {
        if instance.has_drom { instance.follow_mask() } else { Err(Code::INCOMPATIBLE) }
    }
}

/// What `work` gives, unless it fails.
pub(super) fn value<T>(work: impl FnOnce() -> Result<T, Code>) -> Option<T> {
    let mut value = None;
    guarded(|| work().map(|it| value = Some(it)).map(|()| Code::SUCCESS));
    value
}

#[unsafe(no_mangle)]
extern "C" fn DLB_Init_sp(threads: c_int, mask: Option<&Mask>, arguments: Text) -> Handle {
    value(|| {
        Instance::start_handle(
            threads.try_into().unwrap_or(0),
            cpus(mask).ok(),
            &arguments.get().unwrap_or_default(),
        )
    })
}

#[unsafe(no_mangle)]
extern "C" fn DLB_BarrierNamedRegister(name: Text, flags: c_int) -> usize {
    // `DLB_BARRIER_LEWI_RUNTIME` leaves it to the options.
    let lends = (flags < 2).then_some(flags == 1);
    value(|| barriers()?.register(name.bytes().ok_or(Code::UNKNOWN)?, lends)).map_or(0, |it| it + 1)
}

#[unsafe(no_mangle)]
extern "C" fn DLB_BarrierNamedGet(name: Text, flags: c_int) -> usize {
    DLB_BarrierNamedRegister(name, flags)
}

#[unsafe(no_mangle)]
extern "C" fn DLB_Strerror(code: Code) -> *const c_char {
    code.text().as_ptr()
}

/// Fortran programs call these three for a barrier among the node's ranks.
macro_rules! node_barriers {
    ($($name:ident)*) => {$(
        #[unsafe(no_mangle)]
        extern "C" fn $name() {
            guarded(|| barriers()?.wait(None));
        }
    )*};
}
node_barriers!(dlb_mpi_node_barrier dlb_mpi_node_barrier_ dlb_mpi_node_barrier__);
