public class Greeting {
  public static String to(String name) {
    return "Hello, " + name;
  }
}
