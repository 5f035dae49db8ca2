//! PTX's declarations and statements. Names become registers, offsets and positions here.

use std::collections::HashMap;
use std::sync::Arc;

use super::tokens::Tokens;
use super::{Effect, Instruction, Kernel, Operand, Register, SPECIAL, flow};
use crate::memory::TABLES;
use crate::{Result, isa};

/// The newest PTX that a driver for CUDA 12.8 takes.
const NEWEST_VERSION: f32 = 8.7;

#[derive(Clone, Copy)]
enum Symbol {
    /// The first register of `name<count>`, or a single one.
    Registers(Register, Option<usize>),
    /// An address within the variable's own space.
    Variable(u64),
    /// It lies after the kernel's own shared variables.
    DynamicShared,
}

struct Variable<'a> {
    name: &'a str,
    size: usize,
    align: usize,
    contents: Vec<u8>,
}

impl<'a> Variable<'a> {
    fn read(tokens: &mut Tokens<'a>) -> Result<Self> {
        let (mut element, mut align, mut pointer) = (0, 1, false);
        let name = loop {
            match tokens.next() {
                // After `.ptr` it is the alignment of what is pointed to.
                ".align" if pointer => _ = tokens.number()?,
                ".align" => align = tokens.number()? as usize,
                ".ptr" => pointer = true,
                ".global" if pointer => {}
                word if word.starts_with('.') => element = isa::Type::named(&word[1..])?.bytes(),
                name => break name,
            }
        };
        let mut size = element;
        if tokens.eat("[") {
            size *= tokens.list("]", Tokens::number)?.iter().sum::<u64>() as usize;
        }
        let mut contents = Vec::new();
        if tokens.eat("=") {
            let values = match tokens.eat("{") {
                true => tokens.list("}", Tokens::number)?,
                false => vec![tokens.number()?],
            };
            for value in values {
                contents.extend(&value.to_le_bytes()[..element]);
            }
        }
        Ok(Self {
            name,
            size,
            align: align.max(element),
            contents,
        })
    }

    /// Returns its offset in a space of `used` bytes, which grows.
    fn place(&self, used: &mut usize) -> usize {
        let offset = used.next_multiple_of(self.align);
        *used = offset + self.size;
        offset
    }
}

/// Every kernel of a module, for a device of `capability`.
pub fn load(text: &str, capability: u32) -> Result<Vec<Kernel>> {
    let mut tokens = Tokens::new(text);
    module(&mut tokens, text.into(), capability).map_err(|problem| {
        let line = text.lines().nth(tokens.line - 1).unwrap_or_default();
        format!("{problem}, in PTX line {}: {}", tokens.line, line.trim())
    })
}

fn module(tokens: &mut Tokens, text: Arc<str>, capability: u32) -> Result<Vec<Kernel>> {
    let special = SPECIAL.into_iter().enumerate();
    let special = special.map(|(at, name)| (name, Symbol::Registers(at, None)));
    let mut symbols: HashMap<_, _> = special.collect();
    let (mut kernels, mut tables, mut shared) = (Vec::new(), Vec::new(), 0);
    loop {
        match tokens.next() {
            "" => return Ok(kernels),
            ".version" => {
                if !tokens
                    .next()
                    .parse()
                    .is_ok_and(|it: f32| it <= NEWEST_VERSION)
                {
                    return Err("this version of PTX is too new for the driver".into());
                }
            }
            ".target" => {
                let target = tokens.next().trim_matches(|it: char| !it.is_ascii_digit());
                if !target.parse().is_ok_and(|it: u32| it <= capability) {
                    return Err("the target is newer than the device".into());
                }
            }
            ".address_size" => tokens.expect("64")?,
            ".visible" | ".weak" | ".extern" => {}
            ".file" => tokens.skip_line(),
            // LLVM keeps the functions that it has inlined. A call is an unknown instruction.
            ".section" | ".func" => tokens.skip_block(),
            ".shared" => {
                let variable = Variable::read(tokens)?;
                let symbol = match variable.size {
                    0 => Symbol::DynamicShared,
                    _ => Symbol::Variable(variable.place(&mut shared) as u64),
                };
                symbols.insert(variable.name, symbol);
                tokens.expect(";")?;
            }
            ".global" | ".const" => {
                let mut variable = Variable::read(tokens)?;
                let offset = variable.place(&mut tables.len());
                tables.resize(offset, 0);
                variable.contents.resize(variable.size, 0);
                tables.extend(variable.contents);
                symbols.insert(variable.name, Symbol::Variable(TABLES + offset as u64));
                tokens.expect(";")?;
            }
            ".entry" => {
                let entry = Entry {
                    kernel: Kernel {
                        name: tokens.next().to_owned(),
                        registers: SPECIAL.len(),
                        shared,
                        tables: tables.clone(),
                        text: text.clone(),
                        ..Kernel::default()
                    },
                    scopes: vec![symbols.clone()],
                    labels: HashMap::new(),
                    tables: HashMap::new(),
                    jumps: Vec::new(),
                    dynamic_shared_used: false,
                };
                kernels.push(entry.read(tokens)?);
            }
            other => return Err(format!("it does not know `{other}`")),
        }
    }
}

struct Entry<'a> {
    kernel: Kernel,
    scopes: Vec<HashMap<&'a str, Symbol>>,
    labels: HashMap<&'a str, usize>,
    /// The lists of labels that indexed jumps choose from.
    tables: HashMap<&'a str, Vec<&'a str>>,
    /// Each jump's position, and the label or the list that it names.
    jumps: Vec<(usize, &'a str)>,
    dynamic_shared_used: bool,
}

impl<'a> Entry<'a> {
    fn read(mut self, tokens: &mut Tokens<'a>) -> Result<Kernel> {
        let mut used = 0;
        tokens.expect("(")?;
        tokens.list(")", |tokens| {
            tokens.expect(".param")?;
            let variable = Variable::read(tokens)?;
            let offset = variable.place(&mut used);
            self.kernel.params.push((offset, variable.size));
            self.declare(variable.name, Symbol::Variable(offset as u64));
            Ok(())
        })?;
        while tokens.peek() != "{" {
            let (directive, mut sizes) = (tokens.next(), [1; 3]);
            for size in &mut sizes {
                *size = tokens.number()? as u32;
                if !tokens.eat(",") {
                    break;
                }
            }
            match directive {
                ".reqntid" => self.kernel.required_block = Some(sizes),
                ".maxntid" => self.kernel.most_threads = Some(sizes.iter().product()),
                ".minnctapersm" => {}
                other => return Err(format!("it does not know `{other}`")),
            }
        }
        self.statement(tokens)?;
        while self.scopes.len() > 1 {
            self.statement(tokens)?;
        }
        self.push(None, Effect::Exit, tokens);

        for (at, name) in self.jumps {
            let labels = self.tables.get(name).cloned().unwrap_or(vec![name]);
            let find = |label| self.labels.get(label).copied();
            let found: Option<_> = labels.into_iter().map(find).collect();
            if let Effect::Jump(_, targets) = &mut self.kernel.code[at].effect {
                *targets = found.ok_or_else(|| format!("there is no label `{name}`"))?;
            }
        }
        self.kernel.code = flow::in_order(self.kernel.code);
        self.kernel.shared = self.kernel.shared.next_multiple_of(16);
        Ok(self.kernel)
    }

    fn statement(&mut self, tokens: &mut Tokens<'a>) -> Result<()> {
        match tokens.next() {
            "" => return Err("the kernel has no end".into()),
            "{" => self.scopes.push(HashMap::new()),
            "}" => _ = self.scopes.pop(),
            ";" => {}
            ".loc" => tokens.skip_line(),
            ".pragma" => tokens.skip_past(";"),
            word if word.starts_with(".reg") => {
                // Inline assembly may leave out the space before the type.
                if word == ".reg" {
                    tokens.next();
                }
                tokens.list(";", |tokens| {
                    let name = tokens.next();
                    let count = match tokens.eat("<") {
                        true => tokens.list(">", Tokens::number)?.pop(),
                        false => None,
                    };
                    let count = count.map(|it| it as usize);
                    self.declare(name, Symbol::Registers(self.kernel.registers, count));
                    self.kernel.registers += count.unwrap_or(1);
                    Ok(())
                })?;
            }
            space @ (".local" | ".shared") => {
                let variable = Variable::read(tokens)?;
                let used = match space {
                    ".local" => &mut self.kernel.local,
                    _ if self.dynamic_shared_used => return Err("it is declared too late".into()),
                    _ => &mut self.kernel.shared,
                };
                let offset = variable.place(used);
                self.declare(variable.name, Symbol::Variable(offset as u64));
            }
            "@" => {
                let wanted = !tokens.eat("!");
                let guard = (self.register(tokens)?, wanted);
                self.instruction(Some(guard), tokens.next(), tokens)?;
            }
            label if tokens.eat(":") => {
                if tokens.eat(".branchtargets") {
                    let labels = tokens.list(";", |it| Ok(it.next()))?;
                    self.tables.insert(label, labels);
                } else if self.labels.insert(label, self.kernel.code.len()).is_some() {
                    return Err(format!("there are two labels `{label}`"));
                }
            }
            opcode => self.instruction(None, opcode, tokens)?,
        }
        Ok(())
    }

    fn instruction(
        &mut self,
        guard: Option<(Register, bool)>,
        opcode: &str,
        tokens: &mut Tokens<'a>,
    ) -> Result<()> {
        let effect = match opcode {
            "bra" | "bra.uni" | "brx.idx" | "brx.idx.uni" => {
                let mut index = None;
                if opcode.starts_with("brx") {
                    index = Some(self.register(tokens)?);
                    tokens.expect(",")?;
                }
                self.jumps.push((self.kernel.code.len(), tokens.next()));
                Effect::Jump(index, Vec::new())
            }
            "ret" | "exit" => Effect::Exit,
            "bar.sync" | "bar.cta.sync" | "barrier.sync" | "barrier.sync.aligned" => {
                tokens.expect("0")?;
                Effect::Barrier
            }
            _ => {
                let operands = tokens.list(";", |tokens| self.operand(tokens))?;
                match (isa::decode(opcode, &operands)?, operands.first()) {
                    (test, Some(Operand::Register(over))) if opcode.contains(".test_wait") => {
                        Effect::Wait(test, *over)
                    }
                    (action, _) => Effect::Compute(action),
                }
            }
        };
        self.push(guard, effect, tokens);
        Ok(())
    }

    fn push(&mut self, guard: Option<(Register, bool)>, effect: Effect, tokens: &Tokens) {
        let line = tokens.line;
        let instruction = Instruction {
            guard,
            effect,
            line,
        };
        self.kernel.code.push(instruction);
    }

    fn operand(&mut self, tokens: &mut Tokens<'a>) -> Result<Operand> {
        if tokens.eat("{") {
            return Ok(Operand::List(tokens.list("}", |it| self.register(it))?));
        }
        if tokens.eat("[") {
            let base = self.register(tokens)?;
            let offset = if tokens.eat("+") { tokens.number()? } else { 0 };
            tokens.expect("]")?;
            return Ok(Operand::Address(base, offset));
        }
        let first = self.register(tokens)?;
        Ok(match tokens.eat("|") {
            true => Operand::List(vec![first, self.register(tokens)?]),
            false => Operand::Register(first),
        })
    }

    /// The register that has a name's or a number's value.
    fn register(&mut self, tokens: &mut Tokens<'a>) -> Result<Register> {
        let is_number = |it: char| it == '-' || it.is_ascii_digit();
        if tokens.peek().starts_with(is_number) {
            return Ok(self.constant(tokens.number()?));
        }
        let name = tokens.next();
        let stem = name.trim_end_matches(|it: char| it.is_ascii_digit());
        let find = |scope: &HashMap<&str, Symbol>| match (scope.get(name), scope.get(stem)) {
            (Some(Symbol::Registers(_, Some(_))) | None, Some(Symbol::Registers(first, count))) => {
                let number: usize = name[stem.len()..].parse().ok()?;
                (number < (*count)?).then(|| Symbol::Registers(first + number, None))
            }
            (found, _) => found.copied(),
        };
        Ok(match self.scopes.iter().rev().find_map(find) {
            Some(Symbol::Registers(register, _)) => register,
            Some(Symbol::Variable(address)) => self.constant(address),
            Some(Symbol::DynamicShared) => {
                self.dynamic_shared_used = true;
                self.constant(self.kernel.shared.next_multiple_of(16) as u64)
            }
            None if name == "WARP_SZ" => self.constant(32),
            None if name == "%globaltimer" => self.constant(0),
            None if name == "_" => self.unused_register(),
            None => return Err(format!("it does not know `{name}`")),
        })
    }

    fn constant(&mut self, value: u64) -> Register {
        let known = self.kernel.constants.get(&value).copied();
        let register = known.unwrap_or_else(|| self.unused_register());
        self.kernel.constants.insert(value, register);
        register
    }

    fn unused_register(&mut self) -> Register {
        self.kernel.registers += 1;
        self.kernel.registers - 1
    }

    fn declare(&mut self, name: &'a str, symbol: Symbol) {
        let innermost = self.scopes.len() - 1;
        self.scopes[innermost].insert(name, symbol);
    }
}
