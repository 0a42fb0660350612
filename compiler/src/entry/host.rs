//! What the entry function asks of the host: memory, `EnvFunc`s, and the key of random numbers.

use std::mem::offset_of;

use tensorkiln_ir::abi::{EnvFuncCall, Host, View};
use tensorkiln_ir::kernel::{Access, Builder, Callee, CompareOp, ControlFlow, Inst, Type, Var};
use tensorkiln_ir::program::{Buffer, Place};
use tensorkiln_ir::{Dim, TensorType};

use super::actions::Part;

/// The word at `offset` of a struct.
pub fn field(b: &mut Builder, address: Var, offset: usize) -> Var {
    b.load(Type::I64, Access::at(address, offset as i32))
}

/// Gives back the memory whose address is in `cell`, if any is, and clears the cell.
pub fn release(b: &mut Builder, host: Var, cell: Access) {
    let (memory, release) = (b.load(Type::I64, cell), field(b, host, offset_of!(Host, release)));
    let (held, given) =
        (b.compare_to(CompareOp::Ne, memory, 0), b.compare_to(CompareOp::Ne, release, 0));
    let both = b.and(held, given);
    b.when(both, |b| {
        let context = field(b, host, offset_of!(Host, context));
        b.call_void(Callee::Indirect(release), &[context, memory]);
    });
    let null = b.int(0);
    b.store(cell, null);
}

impl Part<'_, '_> {
    /// A new stack slot with each value at its offset.
    fn build(&mut self, fields: &[(usize, Var)]) -> Var {
        let slot = self.b.slot(8 * fields.len());
        fields
            .iter()
            .for_each(|&(offset, value)| self.b.store(Access::at(slot, offset as i32), value));
        slot
    }

    fn shape(&mut self, ty: &TensorType) -> Var {
        let sizes: Vec<(usize, Var)> =
            ty.shape.iter().enumerate().map(|(axis, size)| (8 * axis, self.dim(size))).collect();
        self.build(&sizes)
    }

    /// A callback of the host's, which must be there.
    fn callback(&mut self, offset: usize, missing: String) -> Var {
        let callback = field(&mut self.b, self.host, offset);
        let (absent, status) =
            (self.b.compare_to(CompareOp::Eq, callback, 0), self.shared.status(missing));
        self.fail_if(absent, status);
        callback
    }

    /// Asks the host for `[bytes, output, shape, rank]`, and keeps the address in the frame at `offset`.
    fn allocate(&mut self, request: [Var; 4], what: &str, offset: usize) -> Var {
        self.shared.allocates = true;
        let missing =
            "the model has a size that depends on data, so the host must lend an allocator";
        let allocate = self.callback(offset_of!(Host, allocate), missing.to_owned());
        let context = field(&mut self.b, self.host, offset_of!(Host, context));
        let memory = self.b.call(
            Callee::Indirect(allocate),
            &[&[context], &request[..]].concat(),
            Type::I64,
        );
        let refused = self.b.compare_to(CompareOp::Eq, memory, 0);
        let status = self.shared.status(format!("cannot allocate memory for {what}"));
        self.fail_if(refused, status);
        let cell = self.cell(offset);
        self.b.store(cell, memory);
        memory
    }

    pub fn allocate_buffer(&mut self, buffer: Buffer) {
        let data = &self.shared.program.buffers[buffer];
        let Place::Allocated(output) = data.place else { return };
        let (bytes, null) = (self.dim(&data.ty.bytes()), self.b.int(0));
        let request = match output {
            Some(position) => [
                bytes,
                self.b.int(position as i64),
                self.shape(&data.ty),
                self.b.int(data.ty.rank() as i64),
            ],
            None => [bytes, self.b.int(-1), null, null],
        };
        self.allocate(
            request,
            &format!("a tensor of {}", data.ty),
            self.shared.frame.addresses[&buffer],
        );
    }

    /// Scratch of `each` bytes for every worker.
    pub fn allocate_scratch(&mut self, each: Var) -> Var {
        let (workers, one, null) = (
            field(&mut self.b, self.host, offset_of!(Host, workers)),
            self.b.int(1),
            self.b.int(0),
        );
        let workers = self.b.max(workers, one);
        let request = [self.b.mul(each, workers), self.b.int(-1), null, null];
        self.allocate(request, "a kernel's scratch", self.shared.frame.scratch)
    }

    /// Writes the host's key to `to`, and then the count of the stream's earlier keys.
    pub fn make_key(&mut self, stream: u64, to: Buffer) {
        let (to, counter) = (self.address(to), self.cell(self.shared.frame.streams[&stream]));
        let [call, seed] =
            [0, 8].map(|at| field(&mut self.b, self.host, offset_of!(Host, key) + at));
        let count = self.b.load(Type::I64, counter);
        for (at, word) in [(0, call), (8, seed), (16, count)] {
            self.b.store(Access::at(to, at), word);
        }
        let next = self.b.plus(count, 1);
        self.b.store(counter, next);
    }

    fn views(&mut self, buffers: &[Buffer]) -> Var {
        let mut fields = Vec::new();
        for (position, &buffer) in buffers.iter().enumerate() {
            let ty = &self.shared.program.buffers[buffer].ty;
            let view = [
                (offset_of!(View, data), self.address(buffer)),
                (offset_of!(View, dtype), self.b.int(ty.dtype as i64)),
                (offset_of!(View, rank), self.b.int(ty.rank() as i64)),
                (offset_of!(View, shape), self.shape(ty)),
            ];
            fields
                .extend(view.map(|(offset, value)| (position * size_of::<View>() + offset, value)));
        }
        self.build(&fields)
    }

    pub fn call_host(&mut self, index: usize, inputs: &[Buffer], outputs: &[Buffer], status: i32) {
        let call = &self.shared.program.host_calls[index];
        let label = format!("host_call_{index}");
        self.shared
            .module
            .data
            .push((label.clone(), [call.name.as_bytes(), &[0], &call.attributes].concat()));
        let name = self.b.pure(Inst::DataAddress(label), Type::I64);
        let number = |part: &mut Self, number: usize| part.dim(&Dim::from(number));
        let fields = [
            (offset_of!(EnvFuncCall, name), name),
            (offset_of!(EnvFuncCall, index), number(self, index)),
            (offset_of!(EnvFuncCall, attributes), self.b.plus(name, call.name.len() as i64 + 1)),
            (offset_of!(EnvFuncCall, attribute_bytes), number(self, call.attributes.len())),
            (offset_of!(EnvFuncCall, inputs), self.views(inputs)),
            (offset_of!(EnvFuncCall, input_count), number(self, inputs.len())),
            (offset_of!(EnvFuncCall, outputs), self.views(outputs)),
            (offset_of!(EnvFuncCall, output_count), number(self, outputs.len())),
        ];
        let description = self.build(&fields);
        let missing = format!(
            "the model calls the EnvFunc {:?}, so the host must lend a callback",
            call.name
        );
        let callback = self.callback(offset_of!(Host, call), missing);
        let context = field(&mut self.b, self.host, offset_of!(Host, context));
        let outcome = self.b.call(Callee::Indirect(callback), &[context, description], Type::I32);
        let failed = self.b.compare_to(CompareOp::Ne, outcome, 0);
        self.fail_if(failed, status.into());
    }
}
