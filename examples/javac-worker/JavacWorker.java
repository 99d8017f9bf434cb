import java.io.*;
import java.nio.charset.StandardCharsets;
import java.nio.file.*;
import java.util.*;
import java.util.zip.*;
import javax.tools.*;

/** Compiles Java into a jar, once or as a persistent worker. The arguments are the jar, a class path, and sources. */
public class JavacWorker {
  private static final JavaCompiler JAVAC = ToolProvider.getSystemJavaCompiler();

  public static void main(String[] args) throws IOException {
    if (!args[0].equals("--persistent_worker")) {
      System.exit(compile(Files.readAllLines(Path.of(args[0].substring(1))), System.err));
    }
    for (byte[] request; (request = readSized(System.in)) != null; ) {
      // Every field that matters here is a length and bytes. Field 1 of a WorkRequest holds its arguments.
      var arguments = new ArrayList<String>();
      var fields = new ByteArrayInputStream(request);
      for (int tag; (tag = fields.read()) != -1; ) {
        byte[] value = readSized(fields);
        if (tag >> 3 == 1) arguments.add(new String(value, StandardCharsets.UTF_8));
      }
      var messages = new ByteArrayOutputStream();
      var reply = new ByteArrayOutputStream();
      // A WorkResponse has the exit code in field 1, and the messages in field 2.
      reply.write(new byte[] {1 << 3, (byte) compile(arguments, messages), 2 << 3 | 2});
      writeSized(messages.toByteArray(), reply);
      writeSized(reply.toByteArray(), System.out);
      System.out.flush();
    }
  }

  private static int compile(List<String> arguments, OutputStream messages) throws IOException {
    Path classes = Files.createDirectories(Path.of(arguments.get(0) + ".classes"));
    var options = new ArrayList<>(List.of("-proc:none", "-d", classes.toString(), "-cp"));
    options.addAll(arguments.subList(1, arguments.size()));
    int exitCode = JAVAC.run(null, messages, messages, options.toArray(String[]::new));
    try (var jar = new ZipOutputStream(new FileOutputStream(arguments.get(0))); var paths = Files.walk(classes)) {
      for (Path path : paths.filter(Files::isRegularFile).sorted().toList()) {
        var entry = new ZipEntry(classes.relativize(path).toString());
        entry.setTime(0);
        jar.putNextEntry(entry);
        Files.copy(path, jar);
        Files.delete(path);
      }
    }
    return exitCode;
  }

  private static byte[] readSized(InputStream in) throws IOException {
    int size = 0;
    for (int shift = 0, next; (next = in.read()) != -1; shift += 7) {
      size |= (next & 127) << shift;
      if (next < 128) return in.readNBytes(size);
    }
    return null;
  }

  private static void writeSized(byte[] data, OutputStream out) throws IOException {
    int size = data.length;
    for (; size > 127; size >>= 7) out.write(size & 127 | 128);
    out.write(size);
    out.write(data);
  }
}
