"""Compiles, archives and links C++ with the bot's own tools, in the same actions as rules_cc, which is a download."""

_INCLUDES = ["-Igoogletest", "-Igoogletest/include", "-Igooglemock", "-Igooglemock/include"]
_ATTRIBUTES = {name: attr.label_list(allow_files = True) for name in ("srcs", "hdrs", "deps")}

def _run(ctx, program, arguments, inputs, outputs):
    ctx.actions.run(executable = program, arguments = arguments, inputs = inputs, outputs = outputs, use_default_shell_env = True)

def _compile(ctx):
    objects = []
    for source in ctx.files.srcs:
        code, used = [ctx.actions.declare_file("%s.objects/%s.%s" % (ctx.label.name, source.basename, end)) for end in ("o", "d")]
        arguments = _INCLUDES + ["-std=c++17", "-MD", "-MF", used.path, "-c", source.path, "-o", code.path]
        _run(ctx, "g++", arguments, [source] + ctx.files.hdrs, [code, used])
        objects.append(code)
    return objects

def _library(ctx):
    objects, archive = _compile(ctx), ctx.actions.declare_file("lib%s.a" % ctx.label.name)
    _run(ctx, "ar", ["rcsD", archive.path] + [file.path for file in objects], objects, [archive])
    return DefaultInfo(files = depset([archive]))

def _program(ctx):
    inputs, program = _compile(ctx) + ctx.files.deps, ctx.actions.declare_file(ctx.label.name)
    _run(ctx, "g++", [file.path for file in inputs] + ["-pthread", "-o", program.path], inputs, [program])
    return DefaultInfo(executable = program)

cpp_library = rule(_library, attrs = _ATTRIBUTES)
cpp_binary = rule(_program, attrs = _ATTRIBUTES, executable = True)
