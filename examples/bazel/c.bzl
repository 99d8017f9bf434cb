"""Compiles and links C with the bot's gcc. Unlike rules_cc, this needs no toolchain set-up."""

def _gcc(ctx, mnemonic, arguments, inputs, output):
    ctx.actions.run(
        executable = "gcc",
        arguments = arguments + ["-o", output.path],
        inputs = inputs,
        outputs = [output],
        mnemonic = mnemonic,
        use_default_shell_env = True,
    )

def _c_program(ctx):
    objects = []
    for source in ctx.files.srcs:
        objects.append(ctx.actions.declare_file("%s.objects/%s.o" % (ctx.label.name, source.basename)))
        _gcc(ctx, "CCompile", ["-O2", "-Wall", "-c", source.path], [source] + ctx.files.hdrs, objects[-1])
    program = ctx.actions.declare_file(ctx.label.name)
    _gcc(ctx, "CLink", [file.path for file in objects], objects, program)
    return DefaultInfo(executable = program)

_ATTRIBUTES = {
    "srcs": attr.label_list(allow_files = [".c"]),
    "hdrs": attr.label_list(allow_files = [".h"]),
}

c_binary = rule(_c_program, attrs = _ATTRIBUTES, executable = True)
c_test = rule(_c_program, attrs = _ATTRIBUTES, test = True)
