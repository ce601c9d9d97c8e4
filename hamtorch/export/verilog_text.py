"""The words that the Verilog files of a memory and of a network share."""

import re

from torch import Tensor

from hamtorch.support.checks import quoted

# Enough to cover the range of a bench's own probes, and few enough to simulate in seconds.
BENCH_PROBES = 200

VERDICT = """\
    if (failures == 0) $display("PASS: all %0d probes match", probes);
    else $display("FAIL: %0d of %0d probes differ", failures, probes);
`ifdef __ICARUS__
    // Verilog-2005 itself has no way to set the exit status.
    if (failures != 0) $fatal;
`endif
    $finish;"""

HOW_TO_RUN = """\
## Run it

With Icarus Verilog, in this folder:

    iverilog -g2005 -o {name}.vvp {name}.v {name}_tb.v
    vvp {name}.vvp

It prints PASS, or each probe that differs and then FAIL. To count lookup tables with Yosys:

    yosys -p "synth -top {name} -lut 6" {name}.v
"""

# Those of SystemVerilog, as which many tools read every file.
_KEYWORDS = """
accept_on alias always always_comb always_ff always_latch and assert assign assume automatic before
begin bind bins binsof bit break buf bufif0 bufif1 byte case casex casez cell chandle checker class
clocking cmos config const constraint context continue cover covergroup coverpoint cross deassign
default defparam design disable dist do edge else end endcase endchecker endclass endclocking
endconfig endfunction endgenerate endgroup endinterface endmodule endpackage endprimitive endprogram
endproperty endsequence endspecify endtable endtask enum event eventually expect export extends
extern final first_match for force foreach forever fork forkjoin function generate genvar global
highz0 highz1 if iff ifnone ignore_bins illegal_bins implements implies import incdir include
initial inout input inside instance int integer interconnect interface intersect join join_any
join_none large let liblist library local localparam logic longint macromodule matches medium
modport module nand negedge nettype new nexttime nmos nor noshowcancelled not notif0 notif1 null or
output package packed parameter pmos posedge primitive priority program property protected pull0
pull1 pulldown pullup pulsestyle_ondetect pulsestyle_onevent pure rand randc randcase randsequence
rcmos real realtime ref reg reject_on release repeat restrict return rnmos rpmos rtran rtranif0
rtranif1 s_always s_eventually s_nexttime s_until s_until_with scalared sequence shortint shortreal
showcancelled signed small soft solve specify specparam static string strong strong0 strong1 struct
super supply0 supply1 sync_accept_on sync_reject_on table tagged task this throughout time
timeprecision timeunit tran tranif0 tranif1 tri tri0 tri1 triand trior trireg type typedef union
unique unique0 unsigned until until_with untyped use uwire var vectored virtual void wait wait_order
wand weak weak0 weak1 while wildcard wire with within wor xnor xor
"""


def check_name(name: str) -> None:
    """Raise unless `name` can be that of a module, and the stem of its files' names."""
    if not (isinstance(name, str) and re.fullmatch(r"[A-Za-z_]\w{0,99}", name, re.ASCII)):
        raise ValueError(
            "name= takes up to 100 ASCII letters, digits and underscores, and no digit first; "
            f"got {quoted(name)}"
        )
    if name in _KEYWORDS.split():
        raise ValueError(f"name= cannot be {name!r}, which is a keyword of Verilog")


def check_name_is_free(name: str, module: str) -> None:
    """Raise if a signal within the Verilog `module` has its `name` too."""
    code = re.sub(r"//.*", "", module)
    if len(re.findall(rf"(?<![\w']){name}\b", code)) > 1:
        raise ValueError(f"name= cannot be {name!r}, which names one of the module's signals")


def listed(values: Tensor) -> str:
    """`values` for a note."""
    return ", ".join(str(value).removesuffix(".0") for value in values.tolist())
